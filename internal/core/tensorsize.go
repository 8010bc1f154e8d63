package core

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/dtype"
)

// TensorSize checks a type and a shape, and gives their bytes. Its errors format copies of dims, which keeps the caller's on its stack.
func TensorSize(t dtype.Type, dims []int) (int, error) {
	if len(dims) > MaxRank {
		return 0, fmt.Errorf("the shape has %d dimensions; the most is %d", len(dims), MaxRank)
	}
	count := 1
	for _, dim := range dims {
		if dim < 0 || dim > MaxSize/count {
			return 0, fmt.Errorf("the shape %v has a negative dimension, or is too large", slices.Clone(dims))
		}
		count *= max(dim, 1)
	}
	if slices.Contains(dims, 0) {
		count = 0
	}
	return t.Size(count)
}
