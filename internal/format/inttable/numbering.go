package inttable

import "hash/maphash"

// Numbering counts distinct keys from 0, in the order of their first use. It takes 5 to 14 bytes a key besides the
// packed key itself, where a map takes 18 to 37. The zero value is empty.
type Numbering struct {
	keys    Table
	numbers []uint32 // an open-addressed hash table
	tags    []uint8  // 0 in an empty slot, or else some bits of the hash, which spare most looks at keys
}

var hashSeed = maphash.MakeSeed()

// Len is the number of keys.
func (n *Numbering) Len() int { return n.keys.Len() }

// Key returns the key that has a number.
func (n *Numbering) Key(number int) uint64 { return n.keys.At(number, 0) }

// Find returns the number of a key, if it has one.
func (n *Numbering) Find(key uint64) (number int, found bool) {
	if n.Len() == 0 {
		return 0, false
	}
	slot, _ := n.slotOf(key)
	return int(n.numbers[slot]), n.tags[slot] != 0
}

// Add returns the number of a key, which is the next one if the key is new.
func (n *Numbering) Add(key uint64) (number int, isNew bool) {
	if n.Len() >= len(n.tags)/4*3 {
		n.grow()
	}
	slot, tag := n.slotOf(key)
	if isNew = n.tags[slot] == 0; isNew {
		n.numbers[slot], n.tags[slot] = uint32(n.Len()), tag
		n.keys.Append(key)
	}
	return int(n.numbers[slot]), isNew
}

// AddHashed is Add for things that the caller keeps by number. Those with equal hashes are told apart by same.
func (n *Numbering) AddHashed(hash uint64, same func(number int) bool) (number int, isNew bool) {
	for ; ; hash++ {
		if number, isNew = n.Add(hash); isNew || same(number) {
			return number, isNew
		}
	}
}

// slotOf finds the slot that has the key, or the empty one where it belongs.
func (n *Numbering) slotOf(key uint64) (slot int, tag uint8) {
	hash, mask := maphash.Comparable(hashSeed, key), len(n.tags)-1
	slot, tag = int(hash)&mask, max(uint8(hash>>56), 1)
	for n.tags[slot] != 0 && (n.tags[slot] != tag || n.Key(int(n.numbers[slot])) != key) {
		slot = (slot + 1) & mask
	}
	return slot, tag
}

func (n *Numbering) grow() {
	slots := max(2*len(n.tags), 16)
	n.numbers, n.tags = nil, nil // so that the collector can have them before the new ones are made
	n.numbers, n.tags = make([]uint32, slots), make([]uint8, slots)
	for number := range n.Len() {
		slot, tag := n.slotOf(n.Key(number))
		n.numbers[slot], n.tags[slot] = uint32(number), tag
	}
}
