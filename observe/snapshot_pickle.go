package observe

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
)

// The opcodes of pickle protocol 4 that a snapshot needs.
const (
	opProto      = 0x80
	opStop       = '.'
	opMark       = '('
	opEmptyDict  = '}'
	opSetItems   = 'u'
	opEmptyList  = ']'
	opAppends    = 'e'
	opTuple2     = 0x86
	opFalse      = 0x89
	opInt        = 'J'
	opLong1      = 0x8a
	opUnicode    = 'X'
	opMemoize    = 0x94
	opGet        = 'h'
	opLongGet    = 'j'
	pickleFormat = 4
)

// pickler streams plain data, and writes each string and stack only once. Go's pickle libraries would repeat a stack
// for every event, which makes a snapshot tens of times as large.
type pickler struct {
	out     *bufio.Writer // keeps its first error for finish
	strings map[string]int
	memo    int
}

func newPickler(w io.Writer) *pickler {
	p := &pickler{out: bufio.NewWriterSize(w, 64<<10), strings: map[string]int{}}
	p.op(opProto, pickleFormat)
	return p
}

func (p *pickler) op(code ...byte) { _, _ = p.out.Write(append(p.out.AvailableBuffer(), code...)) }

//nolint:gosec // Callers pass what fits, and a negative number is meant to wrap.
func (p *pickler) op32(code byte, n int) { p.op(code, byte(n), byte(n>>8), byte(n>>16), byte(n>>24)) }

func (p *pickler) finish() error {
	p.op(opStop)
	return p.out.Flush()
}

// dict takes a function that writes keys and values in turn.
func (p *pickler) dict(items func()) {
	p.op(opEmptyDict, opMark)
	items()
	p.op(opSetItems)
}

func (p *pickler) list(items func()) {
	p.op(opEmptyList, opMark)
	items()
	p.op(opAppends)
}

// once writes a value the first time that it meets key, and refers to it afterwards.
func (p *pickler) once(places map[string]int, key string, value func()) {
	switch place, known := places[key]; {
	case !known:
		value()
		p.op(opMemoize)
		places[key] = p.memo
		p.memo++
	case place <= math.MaxUint8:
		p.op(opGet, byte(place)) //nolint:gosec // Just checked.
	default:
		p.op32(opLongGet, place)
	}
}

func (p *pickler) text(s string) {
	p.once(p.strings, s, func() {
		s := validText(s)
		p.op32(opUnicode, len(s))
		_, _ = p.out.WriteString(s)
	})
}

func (p *pickler) number(n int64) {
	if n >= math.MinInt32 && n <= math.MaxInt32 {
		p.op32(opInt, int(n))
		return
	}
	code := [10]byte{opLong1, 8}
	binary.LittleEndian.PutUint64(code[2:], uint64(n)) //nolint:gosec // Two's complement is what the format wants.
	p.op(code[:]...)
}

func (p *pickler) pair(a, b int64) {
	p.number(a)
	p.number(b)
	p.op(opTuple2)
}

func (p *pickler) no() { p.op(opFalse) }

func (p *pickler) numberField(key string, n int64) {
	p.text(key)
	p.number(n)
}

func (p *pickler) textField(key, value string) {
	p.text(key)
	p.text(value)
}
