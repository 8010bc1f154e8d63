package gpumem_test

import (
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// encoded is a GPU tensor that holds the values.
func (r streamPair) encoded(elem dtype.Type, values []float32, dims ...int) gpumem.Tensor {
	r.Helper()
	x := r.Tensor(gpumem.GPU, elem, dims...)
	data := make([]byte, x.Buffer().Len())
	r.OK(dtype.Encode(data, elem, values), gpumem.Upload(r.Ctx, r.S, x, data))
	return x
}

func (r streamPair) text(x gpumem.Tensor) string { r.Helper(); return need(x.Text(r.Ctx, r.S))(r) }

func TestPackedViewsStartOnAByte(t *testing.T) {
	r := newPair(t)
	for elem, size := range map[dtype.Type]int{dtype.Int4: 4, dtype.Float4E2M1: 4, dtype.Float6E2M3: 6, dtype.Float6E3M2: 6} {
		r.run(elem.String(), func(r streamPair) {
			x := r.encoded(elem, []float32{0, 1, 2, 3, 4, 6, 1}, 7)
			r.equal("bytes", x.Buffer().Len(), size)
			r.refused(errorOf(x.At(1)), "element 1 of "+elem.String()+" starts inside a byte")
			r.refused(errorOf(gpumem.Values[int8](x)), "use its own type, or bytes")

			shared := need(x.Slice(0, 3))(r) // its last byte holds some of the next element
			r.refused(gpumem.Fill(r.S, shared, byte(0)), gpumem.ErrReadOnly)
			r.refused(gpumem.Fill(r.S, need(shared.Slice(0, 3))(r), byte(0)), gpumem.ErrReadOnly)
			r.equal("a view that ends inside a byte", r.text(shared), "[0, 1, 2]")
			r.OK(need(x.Slice(4, 3))(r).CopyFrom(r.S, shared))
			r.equal("after a copy into the tail", r.text(x), "[0, 1, 2, 3, 0, 1, 2]")

			wrapped := r.Own(r.Dev.Wrap(r.Ptr(x), size))
			r.equal("wrapped", r.text(need(gpumem.AsTensor(wrapped, elem, 7))(r)), r.text(x))
		})
	}
}

func TestPackedBlocksMoveWholeBytes(t *testing.T) {
	r := newPair(t)
	x := r.encoded(dtype.Int4, []float32{0, 1, 2, 3, 4, 5, 6, 7}, 2, 4)
	r.OK(x.CopyBlock(r.S, x, gpumem.Block{Dim: 1, SrcStart: 2, Count: 2}))
	odd := r.Tensor(gpumem.GPU, dtype.Int4, 2, 3)
	r.refused(x.CopyBlock(r.S, odd, gpumem.Block{Dim: 1, Count: 2}), "start and end on a byte")
	r.refused(x.CopyBlock(r.S, x, gpumem.Block{Dim: 1, SrcStart: 2, Count: 1}), "start and end on a byte")
	r.equal("values", r.text(x), "[[2, 3, 2, 3],\n [6, 7, 6, 7]]")
}
