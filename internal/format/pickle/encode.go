package pickle

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
	"strings"
)

// Encoder streams plain data as a pickle of protocol 4. It writes each string, and each value given to Shared, only
// once. Go's pickle libraries would repeat a stack for every event, which makes a snapshot tens of times as large.
type Encoder struct {
	out     *bufio.Writer // keeps its first error for Close
	strings Memo
	memoLen int
}

// Memo maps the keys of values that one Encoder has written to their indexes in the pickle's memo.
type Memo map[string]int

// NewEncoder starts a pickle. Write one value, which may contain others, and then call Close.
func NewEncoder(w io.Writer) *Encoder {
	const protocol = 4
	e := &Encoder{out: bufio.NewWriterSize(w, 64<<10), strings: Memo{}}
	e.op(opProto, protocol)
	return e
}

// Close ends the pickle, and returns the first error of any write. It does not close the writer.
func (e *Encoder) Close() error {
	e.op(opStop)
	return e.out.Flush()
}

// Dict writes a dictionary. items writes its keys and values in turn.
func (e *Encoder) Dict(items func()) {
	e.op(opEmptyDict, opMark)
	items()
	e.op(opSetItems)
}

// List writes a list of the values that items writes.
func (e *Encoder) List(items func()) {
	e.op(opEmptyList, opMark)
	items()
	e.op(opAppends)
}

// Shared calls write the first time that memo meets key, and afterwards writes a reference to that value.
func (e *Encoder) Shared(memo Memo, key string, write func()) {
	switch index, known := memo[key]; {
	case !known:
		write()
		e.op(opMemoize)
		memo[key] = e.memoLen
		e.memoLen++
	case index <= math.MaxUint8:
		e.op(opBinGet, byte(index))
	default:
		e.op32(opLongBinGet, index)
	}
}

// Text writes a string. Bytes that are not UTF-8 are replaced, since Python would refuse the whole pickle.
func (e *Encoder) Text(s string) {
	e.Shared(e.strings, s, func() {
		s := strings.ToValidUTF8(s, "\uFFFD")
		e.op32(opBinUnicode, len(s))
		_, _ = e.out.WriteString(s)
	})
}

// Int writes an integer.
func (e *Encoder) Int(n int64) {
	if n >= math.MinInt32 && n <= math.MaxInt32 {
		e.op32(opBinInt, int(n))
		return
	}
	code := [10]byte{opLong1, 8}
	binary.LittleEndian.PutUint64(code[2:], uint64(n))
	e.op(code[:]...)
}

// Pair writes a tuple of two integers.
func (e *Encoder) Pair(a, b int64) {
	e.Int(a)
	e.Int(b)
	e.op(opTuple2)
}

// False writes Python's False.
func (e *Encoder) False() { e.op(opNewFalse) }

// IntField writes a key and its value, inside Dict.
func (e *Encoder) IntField(key string, n int64) {
	e.Text(key)
	e.Int(n)
}

// TextField writes a key and its value, inside Dict.
func (e *Encoder) TextField(key, value string) {
	e.Text(key)
	e.Text(value)
}

func (e *Encoder) op(code ...byte) { _, _ = e.out.Write(append(e.out.AvailableBuffer(), code...)) }

// op32 writes an opcode and the low 32 bits of n, little-endian.
func (e *Encoder) op32(code byte, n int) { e.op(code, byte(n), byte(n>>8), byte(n>>16), byte(n>>24)) }
