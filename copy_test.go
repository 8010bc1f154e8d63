package gpumem_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// pastBounce is an odd size that a copy between Host and GPU memory makes in two pieces.
const pastBounce = 4<<20 + 4099

func (r rig) eachPair(test func(r rig, to, from gpumem.Kind)) {
	for _, to := range everyKind {
		for _, from := range everyKind {
			r.run(fmt.Sprintf("%v to %v", from, to), func(r rig) { test(r, to, from) })
		}
	}
}

func TestCopyKeepsStreamOrderBetweenAllKinds(t *testing.T) {
	newRig(t).eachPair(func(r rig, to, from gpumem.Kind) {
		sizes := []int{1, 70001}
		if to != gpumem.Managed && from != gpumem.Managed {
			sizes = append(sizes, pastBounce)
		}
		for _, size := range sizes {
			dst, src := r.alloc(to, size+8), r.alloc(from, size+8)
			data := r.scribble(src)
			want := r.inOrder(dst, func() {
				r.ok(need(dst.Slice(3, size))(r).CopyFrom(r.s, need(src.Slice(1, size))(r)))
			})
			copy(want[3:], data[1:1+size])
			r.holds(dst, want)
		}
	})
}

func TestCopyReadsItsSourceInStreamOrder(t *testing.T) {
	newRig(t).eachPair(func(r rig, to, from gpumem.Kind) {
		dst, src, value := r.alloc(to, 1001), r.alloc(from, 1001), byte(0)
		r.inOrder(dst, func() {
			value++
			r.ok(src.Fill(r.s, value), dst.CopyFrom(r.s, src), src.Fill(r.s, 0xff))
		})
		r.holds(dst, bytes.Repeat([]byte{value}, 1001))
	})
}

func TestCopyBlockKeepsStreamOrderBetweenAllKinds(t *testing.T) {
	newRig(t).eachPair(func(r rig, to, from gpumem.Kind) {
		type layout struct{ outer, count, inner int }
		layouts := []layout{{5, 3, 7}, {1, 2, 9}}
		if min(to, from) == gpumem.GPU && max(to, from) == gpumem.Host {
			layouts = append(layouts, layout{1031, 4099, 1}, layout{2, pastBounce, 1}) // many rows, and wide ones
		}
		for _, l := range layouts {
			dst, src := r.tensor(to, dtype.Uint8, l.outer, l.count+4, l.inner), r.tensor(from, dtype.Uint8, l.outer, l.count+1, l.inner)
			data := r.scribble(src.Buffer())
			want := r.inOrder(dst.Buffer(), func() {
				r.ok(dst.CopyBlock(r.s, src, gpumem.Block{Dim: -2, DstStart: 3, SrcStart: 1, Count: l.count}))
			})
			for row := range l.outer {
				copy(want[(row*(l.count+4)+3)*l.inner:], data[(row*(l.count+1)+1)*l.inner:][:l.count*l.inner])
			}
			r.holds(dst.Buffer(), want)
		}
	})
}

func TestCopyWithinOneTensor(t *testing.T) {
	r := newRig(t)
	for _, kind := range everyKind {
		x := r.tensor(kind, dtype.Int16, 2, 4)
		r.ok(gpumem.Upload(r.ctx(), r.s, x, []int16{1, 2, 3, 4, 5, 6, 7, 8}))
		r.ok(x.CopyBlock(r.s, x, gpumem.Block{Dim: 1, DstStart: 2, Count: 2}))
		r.ok(x.CopyFrom(r.s, x), x.CopyBlock(r.s, x, gpumem.Block{Dim: 1, DstStart: 4}))
		r.refused(x.CopyBlock(r.s, x, gpumem.Block{Dim: 1, DstStart: 1, Count: 2}), "overlap")
		r.refused(need(x.Buffer().Slice(0, 8))(r).CopyFrom(r.s, need(x.Buffer().Slice(7, 8))(r)), "overlap")
		r.equal(kind.String(), valuesOn[int16](r, x), []int16{1, 2, 1, 2, 5, 6, 5, 6})
	}
}

func valuesOn[T dtype.Element](r rig, x gpumem.Tensor) []T {
	r.Helper()
	values := make([]T, x.Len())
	r.ok(gpumem.Download(r.ctx(), r.s, values, x))
	return values
}

func TestCloneCarriesValuesFromKindToKind(t *testing.T) {
	r := newRig(t)
	for _, elem := range []dtype.Type{dtype.Float32, dtype.Float16, dtype.Int8, dtype.Uint8, dtype.Int32} {
		host := r.tensor(gpumem.Host, elem, 16, 8)
		want := r.scribble(host.Buffer())
		gpu := need(host.Clone(r.s, r.dev.Allocator(gpumem.GPU)))(r)
		pinned := need(gpu.Clone(r.s, r.dev.Allocator(gpumem.Pinned)))(r)
		r.equal("the clone", []any{pinned.DType(), pinned.Shape(), pinned.Buffer().Kind()}, []any{elem, host.Shape(), gpumem.Pinned})
		r.holds(pinned.Buffer(), want)

		r.ok(gpu.Buffer().Fill(r.s, 0), need(pinned.Flatten())(r).CopyFrom(r.s, gpu))
		r.holds(pinned.Buffer(), make([]byte, len(want)))
		r.holds(host.Buffer(), want)
		r.ok(gpu.Free(), pinned.Free())
	}
}
