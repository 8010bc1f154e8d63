package gpumem

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// TensorPair is one layer for [Stream.CopyRows]. Its tensors have the same element type, and the same extents in every
// dimension but the first. It will not gain fields.
type TensorPair struct{ Dst, Src Tensor }

// CopyRows queues a copy of row srcRows[i] of Src to row dstRows[i] of Dst, for each i and in each layer. A row is
// what [Tensor.At] gives for one index, such as a block of a paged KV cache. The tensors may be of any kinds, and Dst may
// be Src. It does not keep the slices, so a graph that captures it copies the same rows at each launch.
//
// The rows are copied in no particular order. So a call is refused if a destination row overlaps another, or any source
// row, in the same layer or another; a source row may be named many times. Nothing is queued unless every index and
// layer passes its checks.
//
// Its first use on a GPU may load a kernel. See [Device.Preload].
func (s *Stream) CopyRows(layers []TensorPair, dstRows, srcRows []int, opts ...CopyOption) error {
	rows := ops.IndexedCopy{
		Layers: len(layers), DstRows: dstRows, SrcRows: srcRows, EnginesOnly: callargs.Apply(copySettings{}, opts).enginesOnly,
	}
	return fail("copy rows", ops.CopyIndexed(s.core(), rows, func(i int) (ops.Layer, error) { return layerOf(&layers[i].Dst, &layers[i].Src) }))
}

func layerOf(dst, src *Tensor) (ops.Layer, error) {
	if err := checkSameType(*dst, *src); err != nil {
		return ops.Layer{}, err
	}
	to, from := dst.shape.dims(), src.shape.dims()
	if len(to) == 0 || len(from) == 0 {
		return ops.Layer{}, errors.New("a tensor of rank 0 has no rows")
	}
	if !slices.Equal(to[1:], from[1:]) {
		return ops.Layer{}, fmt.Errorf("the source %s and the destination %s differ in more than their first dimension", spell(from), spell(to))
	}
	bits := volume(to[1:]) * dst.elem.Bits()
	if bits%8 != 0 {
		return ops.Layer{}, fmt.Errorf("a row of %v %s ends inside a byte", dst.elem, spell(to))
	}
	return ops.Layer{Dst: dst.buf.core(), Src: src.buf.core(), RowSize: bits / 8, DstRows: to[0], SrcRows: from[0]}, nil
}
