package pickle

import (
	"encoding/binary"
	"hash/maphash"
	"slices"

	"github.com/gpumem/gpumem/internal/format/inttable"
)

// A container is a list or a dictionary, whose keys and values alternate.
type container struct {
	at     uint32 // where its form keeps the items
	form   form
	pairs  uint8 // of a row
	depth  uint8
	nested bool // it is inside another, so it can change only as part of a cycle
}

// A form is a way to keep items. A snapshot is mostly millions of small dictionaries with the same keys, and of lists
// that repeat, and picklers fill each of those in one step.
type form uint8

const (
	empty  form = iota
	row         // of the table for dictionaries of its length, where keys that repeat take no room
	common      // a list that all equal ones share
	own         // a slice that can grow
)

const (
	mostRowPairs    = 16
	mostCommonItems = 1024
)

// A store holds the items of all containers.
type store struct {
	rows    [mostRowPairs + 1]inttable.Table // by the number of pairs
	common  table[[]Value]
	numbers inttable.Numbering // of the common lists
	own     table[[]Value]

	cells []uint64 // scratch
	key   []byte   // scratch
}

var hashSeed = maphash.MakeSeed()

// items unpacks a row, so it is quick only for the other forms.
func (s *store) items(c *container) []Value {
	switch c.form {
	case common:
		return *s.common.at(int(c.at))
	case own:
		return *s.own.at(int(c.at))
	case row:
		items := make([]Value, 2*c.pairs)
		for i := range items {
			items[i] = s.item(c, i)
		}
		return items
	default:
		return nil
	}
}

func (s *store) len(c *container) int {
	if c.form == row {
		return 2 * int(c.pairs)
	}
	return len(s.items(c))
}

func (s *store) item(c *container, i int) Value {
	if c.form == row {
		return Value(s.rows[c.pairs].At(int(c.at), i))
	}
	return s.items(c)[i]
}

// add copies items to the end of a container that has the tag.
func (s *store) add(c *container, tag Value, items []Value) {
	switch {
	case len(items) == 0:
	case c.form == empty && tag == tagDict && len(items) <= 2*mostRowPairs:
		c.form, c.pairs, c.at = row, uint8(len(items)/2), s.addRow(items)
	case c.form == empty && tag == tagList && len(items) <= mostCommonItems:
		c.form, c.at = common, s.addCommon(items)
	case c.form == own:
		kept := s.own.at(int(c.at))
		*kept = append(*kept, items...)
	default:
		all := slices.Concat(s.items(c), items)
		c.form, c.at = own, uint32(s.own.add(all))
	}
}

func (s *store) addRow(items []Value) uint32 {
	s.cells = s.cells[:0]
	for _, item := range items {
		s.cells = append(s.cells, uint64(item))
	}
	rows := &s.rows[len(items)/2]
	rows.Append(s.cells...)
	return uint32(rows.Len() - 1)
}

func (s *store) addCommon(items []Value) uint32 {
	s.key = s.key[:0]
	for _, item := range items {
		s.key = binary.LittleEndian.AppendUint32(s.key, uint32(item))
	}
	same := func(number int) bool { return slices.Equal(*s.common.at(number), items) }
	number, isNew := s.numbers.AddHashed(maphash.Bytes(hashSeed, s.key)>>32, same) // half a hash takes half the room
	if isNew {
		s.common.add(slices.Clone(items))
	}
	return uint32(number)
}
