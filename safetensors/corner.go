package safetensors

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/kernels"
)

// matchShape has the item placed in the corner of a destination of that shape, or says why it cannot be. The item's type is
// final.
func (c converting) matchShape(it *item, dst []int) (err error) {
	if slices.Equal(dst, it.dims) {
		return nil
	}
	if len(dst) != len(it.dims) {
		return errors.New("a load does not reshape")
	}
	for dim, extent := range it.dims {
		if extent > dst[dim] {
			return errors.New("it does not fit, and a load does not reshape")
		}
	}
	if !c.inCorner {
		return errors.New("pass WithCorners to fill only a corner")
	}
	it.conversion.Gaps, err = cornerGaps(it.dims, dst, it.conversion.To.Bits())
	return err
}

var errCornerSplitsBytes = errors.New("the corner's rows would start or end inside a byte")

// cornerGaps finds what to skip of a tensor of the shape outer, so as to write only its corner of the shape inner.
func cornerGaps(inner, outer []int, elementBits int) (gaps []kernels.Gap, err error) {
	if slices.Contains(inner, 0) {
		return nil, nil
	}
	total := elementBits
	for _, extent := range inner {
		total *= extent
	}
	if total%8 != 0 {
		return nil, errCornerSplitsBytes
	}
	// In bits: the corner's share of the dimensions from dim on, and the outer tensor's step in dim.
	every, stride := elementBits, elementBits
	for dim := len(inner) - 1; dim > 0; dim-- {
		every *= inner[dim]
		if skip := (outer[dim] - inner[dim]) * stride; skip > 0 && every < total {
			if every%8 != 0 || skip%8 != 0 {
				return nil, errCornerSplitsBytes
			}
			gaps = append(gaps, kernels.Gap{Every: every / 8, Skip: skip / 8})
		}
		stride *= outer[dim]
	}
	return gaps, nil
}
