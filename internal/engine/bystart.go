package engine

import "math/bits"

// byStart finds blocks by their first address. A Go map took a tenth of an allocation and its free, since it hashes with
// care, and seeds itself again whenever it empties. This is linear probing, at most half full. The zero value is empty.
type byStart struct {
	slots []startSlot
	shift int // leaves a hash as many bits as index the slots
	count int
}

type startSlot struct {
	addr  uintptr
	block *block // nil in an empty slot
}

const leastSlots = 64

func (t *byStart) home(addr uintptr) int {
	const golden = 0x9e3779b97f4a7c15
	h := uint64(addr) * golden
	return int((h ^ h>>32) * golden >> t.shift)
}

// place is the index of addr, or of the empty slot where it would go.
func (t *byStart) place(addr uintptr) int {
	i := t.home(addr)
	for t.slots[i].block != nil && t.slots[i].addr != addr {
		i = (i + 1) & (len(t.slots) - 1)
	}
	return i
}

func (t *byStart) get(addr uintptr) *block {
	if t.count == 0 {
		return nil
	}
	return t.slots[t.place(addr)].block
}

func (t *byStart) put(b *block) {
	if 2*t.count >= len(t.slots) {
		t.resize(max(2*len(t.slots), leastSlots))
	}
	slot := &t.slots[t.place(b.Addr)]
	if slot.block == nil {
		t.count++
	}
	*slot = startSlot{b.Addr, b}
}

// take removes a block and returns it, or nil.
func (t *byStart) take(addr uintptr) *block {
	if t.count == 0 {
		return nil
	}
	gap, mask := t.place(addr), len(t.slots)-1
	taken := t.slots[gap].block
	if taken == nil {
		return nil
	}
	// Later blocks move up, unless that would put them before their homes.
	for i := (gap + 1) & mask; t.slots[i].block != nil; i = (i + 1) & mask {
		if (i-t.home(t.slots[i].addr))&mask >= (i-gap)&mask {
			t.slots[gap], gap = t.slots[i], i
		}
	}
	t.slots[gap] = startSlot{}
	const keptSlots = 4096
	if t.count--; len(t.slots) > keptSlots && 16*t.count < len(t.slots) {
		t.resize(len(t.slots) / 2)
	}
	return taken
}

func (t *byStart) resize(length int) {
	old := t.slots
	t.slots, t.shift = make([]startSlot, length), 64-bits.TrailingZeros(uint(length))
	for _, slot := range old {
		if slot.block != nil {
			t.slots[t.place(slot.addr)] = slot
		}
	}
}

func (t *byStart) all(yield func(*block) bool) {
	for _, slot := range t.slots {
		if slot.block != nil && !yield(slot.block) {
			return
		}
	}
}
