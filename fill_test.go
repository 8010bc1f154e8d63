package gpumem_test

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func fillsInOrder[T dtype.Element](r rig, kind gpumem.Kind, value T, count int) {
	r.Helper()
	x, element := r.tensor(kind, dtype.Of[T](), count+2), need(binary.Append(nil, binary.LittleEndian, value))(r)
	want := r.inOrder(x.Buffer(), func() { r.ok(gpumem.Fill(r.s, need(x.Slice(1, count))(r), value)) })
	copy(want[len(element):], bytes.Repeat(element, count))
	r.holds(x.Buffer(), want)
}

func TestFillKeepsStreamOrderAndItsBounds(t *testing.T) {
	r := newRig(t)
	for _, kind := range everyKind {
		r.run(kind.String(), func(r rig) {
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
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		dirty := r.own(a.Alloc(r.s, 1001))
		r.scribble(dirty)
		r.sync()
		r.ok(dirty.Free())
		r.holds(r.own(a.Alloc(r.s, 1001, gpumem.WithZeros(), nil)), make([]byte, 1001))
		r.holds(r.own(a.Alloc(r.s, 0, gpumem.WithZeros())), nil)
	})
}
