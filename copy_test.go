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

func (r streamPair) eachPair(test func(r streamPair, to, from gpumem.Kind)) {
	for _, to := range everyKind {
		for _, from := range everyKind {
			r.run(fmt.Sprintf("%v to %v", from, to), func(r streamPair) { test(r, to, from) })
		}
	}
}

func TestCopyKeepsStreamOrderBetweenAllKinds(t *testing.T) {
	newPair(t).eachPair(func(r streamPair, to, from gpumem.Kind) {
		sizes := []int{1, 70001}
		if to != gpumem.Managed && from != gpumem.Managed {
			sizes = append(sizes, pastBounce)
		}
		for _, size := range sizes {
			dst, src := r.Alloc(to, size+8), r.Alloc(from, size+8)
			data := r.scribble(src)
			want := r.inOrder(dst, func() {
				r.OK(need(dst.Slice(3, size))(r).CopyFrom(r.S, need(src.Slice(1, size))(r)))
			})
			copy(want[3:], data[1:1+size])
			r.Holds(dst, want)
		}
	})
}

func TestCopyReadsItsSourceInStreamOrder(t *testing.T) {
	newPair(t).eachPair(func(r streamPair, to, from gpumem.Kind) {
		dst, src, value := r.Alloc(to, 1001), r.Alloc(from, 1001), byte(0)
		r.inOrder(dst, func() {
			value++
			r.OK(src.Fill(r.S, value), dst.CopyFrom(r.S, src), src.Fill(r.S, 0xff))
		})
		r.Holds(dst, bytes.Repeat([]byte{value}, 1001))
	})
}

func TestCopyBlockKeepsStreamOrderBetweenAllKinds(t *testing.T) {
	newPair(t).eachPair(func(r streamPair, to, from gpumem.Kind) {
		type layout struct{ outer, count, inner int }
		layouts := []layout{{5, 3, 7}, {1, 2, 9}}
		if min(to, from) == gpumem.GPU && max(to, from) == gpumem.Host {
			layouts = append(layouts, layout{1031, 4099, 1}, layout{2, pastBounce, 1}) // many rows, and wide ones
		}
		for _, l := range layouts {
			dst, src := r.Tensor(to, dtype.Uint8, l.outer, l.count+4, l.inner), r.Tensor(from, dtype.Uint8, l.outer, l.count+1, l.inner)
			data := r.scribble(src.Buffer())
			want := r.inOrder(dst.Buffer(), func() {
				r.OK(dst.CopyBlock(r.S, src, gpumem.Block{Dim: -2, DstStart: 3, SrcStart: 1, Count: l.count}))
			})
			for row := range l.outer {
				copy(want[(row*(l.count+4)+3)*l.inner:], data[(row*(l.count+1)+1)*l.inner:][:l.count*l.inner])
			}
			r.Holds(dst.Buffer(), want)
		}
	})
}

func TestCopyWithinOneTensor(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		x := r.Tensor(kind, dtype.Int16, 2, 4)
		r.OK(gpumem.Upload(r.Ctx, r.S, x, []int16{1, 2, 3, 4, 5, 6, 7, 8}))
		r.OK(x.CopyBlock(r.S, x, gpumem.Block{Dim: 1, DstStart: 2, Count: 2}))
		r.OK(x.CopyFrom(r.S, x), x.CopyBlock(r.S, x, gpumem.Block{Dim: 1, DstStart: 4}))
		r.refused(x.CopyBlock(r.S, x, gpumem.Block{Dim: 1, DstStart: 1, Count: 2}), "overlap")
		r.refused(need(x.Buffer().Slice(0, 8))(r).CopyFrom(r.S, need(x.Buffer().Slice(7, 8))(r)), "overlap")
		r.equal(kind.String(), valuesOn[int16](r, x), []int16{1, 2, 1, 2, 5, 6, 5, 6})
	}
}

func valuesOn[T dtype.Element](r streamPair, x gpumem.Tensor) []T {
	r.Helper()
	values := make([]T, x.Len())
	r.OK(gpumem.Download(r.Ctx, r.S, values, x))
	return values
}

func TestCloneCarriesValuesFromKindToKind(t *testing.T) {
	r := newPair(t)
	for _, elem := range []dtype.Type{dtype.Float32, dtype.Float16, dtype.Int8, dtype.Uint8, dtype.Int32} {
		host := r.Tensor(gpumem.Host, elem, 16, 8)
		want := r.scribble(host.Buffer())
		gpu := need(host.Clone(r.S, r.Dev.Allocator(gpumem.GPU)))(r)
		pinned := need(gpu.Clone(r.S, r.Dev.Allocator(gpumem.Pinned)))(r)
		r.equal("the clone", []any{pinned.DType(), pinned.Shape(), pinned.Buffer().Kind()}, []any{elem, host.Shape(), gpumem.Pinned})
		r.Holds(pinned.Buffer(), want)

		r.OK(gpu.Buffer().Fill(r.S, 0), need(pinned.Flatten())(r).CopyFrom(r.S, gpu))
		r.Holds(pinned.Buffer(), make([]byte, len(want)))
		r.Holds(host.Buffer(), want)
		r.OK(gpu.Free(), pinned.Free())
	}
}
