package gpumem_test

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func fillsInOrder[T dtype.Element](r streamPair, kind gpumem.Kind, value T, count int) {
	r.Helper()
	x, element := r.Tensor(kind, dtype.Of[T](), count+2), need(binary.Append(nil, binary.LittleEndian, value))(r)
	want := r.inOrder(x.Buffer(), func() { r.OK(gpumem.Fill(r.S, need(x.Slice(1, count))(r), value)) })
	copy(want[len(element):], bytes.Repeat(element, count))
	r.Holds(x.Buffer(), want)
}

func TestFillKeepsStreamOrderAndItsBounds(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		r.run(kind.String(), func(r streamPair) {
			fillsInOrder(r, kind, true, 1)
			fillsInOrder(r, kind, int8(-3), 1001)
			fillsInOrder(r, kind, dtype.ToF16(0.1), 1001)
			fillsInOrder(r, kind, float32(-0.1), 1001)
			fillsInOrder(r, kind, int64(-1), 1001) // both halves alike
			fillsInOrder(r, kind, 0.1, 1)
			fillsInOrder(r, kind, complex64(1-2i), 1001)
			fillsInOrder(r, kind, 0.1, 0)
			if kind != gpumem.Managed {
				fillsInOrder(r, kind, uint64(0x0102030405060708), pastBounce/8)
			}
		})
	}
}

func TestWithZerosClearsReusedMemory(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		dirty := r.Own(a.Alloc(r.S, 1001))
		r.scribble(dirty)
		r.Sync(r.S)
		r.OK(dirty.Free())
		r.Holds(r.Own(a.Alloc(r.S, 1001, gpumem.WithZeros(), nil)), make([]byte, 1001))
		r.Holds(r.Own(a.Alloc(r.S, 0, gpumem.WithZeros())), nil)
	})
}
