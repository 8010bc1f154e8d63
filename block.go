package gpumem

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ops"
)

// Block is a range of one dimension, with all of the others.
type Block struct {
	// Dim is the dimension; -1 is the last.
	Dim int
	// DstStart and SrcStart are the first indexes in that dimension.
	DstStart, SrcStart int
	Count              int

	_ struct{}
}

// CopyBlock queues a copy of a block of src, such as some of its columns, into a block of t. The tensors have the
// same element type and rank, and the same extents in the other dimensions. They may be the same tensor, if the blocks
// do not overlap.
func (t Tensor) CopyBlock(s *Stream, src Tensor, block Block) error {
	rows, err := blockRows(t, src, block)
	if err == nil {
		err = ops.CopyRowsFrom(t.buf.core(), s.core(), src.buf.core(), rows)
	}
	return fail("copy block", err)
}

func blockRows(dst, src Tensor, block Block) (driver.Rows, error) {
	if err := checkSameType(dst, src); err != nil {
		return driver.Rows{}, err
	}
	dim, err := axis(block.Dim, dst.shape.rank)
	if err != nil {
		return driver.Rows{}, err
	}
	to, from := dst.shape, src.shape
	to.extents[dim], from.extents[dim] = 0, 0
	if to != from {
		return driver.Rows{}, fmt.Errorf("the source %s and the destination %s differ in more than dimension %d",
			spell(src.shape.dims()), spell(dst.shape.dims()), dim)
	}
	dstExtent, srcExtent := dst.shape.extents[dim], src.shape.extents[dim]
	if err := checkRange(block.DstStart, block.Count, dstExtent); err != nil {
		return driver.Rows{}, fmt.Errorf("destination: %w", err)
	}
	if err := checkRange(block.SrcStart, block.Count, srcExtent); err != nil {
		return driver.Rows{}, fmt.Errorf("source: %w", err)
	}

	count, bits := volume(to.dims()[:dim]), volume(to.dims()[dim+1:])*dst.elem.Bits()
	edges := block.DstStart*bits | block.SrcStart*bits | block.Count*bits
	if count > 1 {
		edges |= dstExtent*bits | srcExtent*bits
	}
	if edges%8 != 0 && count*block.Count > 0 {
		return driver.Rows{}, fmt.Errorf("each run of %v in the block must start and end on a byte", dst.elem)
	}
	return driver.Rows{
		Dst: uintptr(block.DstStart * bits / 8), Src: uintptr(block.SrcStart * bits / 8),
		DstPitch: dstExtent * bits / 8, SrcPitch: srcExtent * bits / 8,
		Width: block.Count * bits / 8, Count: count,
	}, nil
}
