// Package pickle reads and writes plain data in Python's pickle format: numbers, strings, lists, tuples and
// dictionaries. [Decode] reads protocols 2 to 5. It refuses whatever would import or call code, and takes time and
// memory in proportion to its input.
//
// github.com/kisielk/og-rek does not serve here. It memoises a list before it is filled, so the frames that a PyTorch
// snapshot shares between events come back empty, and it cannot bound its nesting or its memory.
package pickle

import "github.com/gpumem/gpumem/internal/format/inttable"

// Value is a handle on something in a [Data]. Two are equal if they are the same list or dictionary, or equal strings.
// The zero Value is None, and also stands for booleans and floats, whose values are not kept.
//
// It takes four bytes, because a long snapshot has hundreds of millions.
type Value uint32

// A Value's low bits are its tag, and the rest is a small integer or an index into a table.
const (
	tagOther Value = iota
	tagSmall
	tagLarge
	tagString
	tagList // or tuple
	tagDict

	tagBits  = 3
	maxIndex = 1<<(32-tagBits) - 1
)

func tagged(tag Value, index int) Value { return Value(index)<<tagBits | tag }

func (v Value) tag() Value { return v & (1<<tagBits - 1) }
func (v Value) index() int { return int(v >> tagBits) }

// IsList reports whether v is a list or a tuple.
func (v Value) IsList() bool { return v.tag() == tagList }

// IsDict reports whether v is a dictionary.
func (v Value) IsDict() bool { return v.tag() == tagDict }

// Data is a decoded pickle. It has no cycles, but any part may be reached by many paths.
type Data struct {
	Root Value

	large      inttable.Table // the high and the low half, since addresses and times have few high ones
	strings    table[string]
	interned   map[string]Value
	containers table[container]
	store      store
}

// Items is the contents of a list, and nil for anything else. Equal lists may share it.
func (d *Data) Items(v Value) []Value {
	if !v.IsList() {
		return nil
	}
	return d.store.items(d.containers.at(v.index()))
}

// Get looks up a key. It gives None if that is missing or dict is not a dictionary.
func (d *Data) Get(dict Value, key string) Value {
	name, ok := d.interned[key]
	if !ok || !dict.IsDict() {
		return 0
	}
	c := d.containers.at(dict.index())
	for i := d.store.len(c) - 2; i >= 0; i -= 2 {
		if d.store.item(c, i) == name {
			return d.store.item(c, i+1)
		}
	}
	return 0
}

// Int reports whether v is an integer, and gives its 64 bits; a negative one is in two's complement.
func (d *Data) Int(v Value) (bits uint64, ok bool) {
	switch v.tag() {
	case tagSmall:
		return uint64(v.index()), true
	case tagLarge:
		return d.large.At(v.index(), 0)<<32 | d.large.At(v.index(), 1), true
	}
	return 0, false
}

// Text is the contents of a string or of bytes, and "" for anything else.
func (d *Data) Text(v Value) string {
	if v.tag() != tagString {
		return ""
	}
	return *d.strings.at(v.index())
}

const tablePage = 1 << 10

// A table is a slice that grows without copying.
type table[T any] struct {
	pages []*[tablePage]T
	len   int
}

func (t *table[T]) at(i int) *T { return &t.pages[i/tablePage][i%tablePage] }

func (t *table[T]) add(item T) (index int) {
	if t.len%tablePage == 0 {
		t.pages = append(t.pages, new([tablePage]T))
	}
	*t.at(t.len) = item
	t.len++
	return t.len - 1
}
