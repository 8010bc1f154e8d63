package safetensors

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// entry is one tensor of a header. It is kept small because a header can list millions.
type entry struct {
	name       string
	dims       string // the first MaxRank extents, as varints
	begin, end uint64 // from the start of the data as parsed, and of the file once checked
	rank       int32
	position   int32 // in its header
	shard      int32
	dtype      dtype.Type
}

func (e *entry) size() int { return int(e.end - e.begin) }

func (e *entry) appendExtents(extents []uint64) []uint64 {
	for rest := []byte(e.dims); len(rest) > 0; {
		extent, n := binary.Uvarint(rest)
		extents, rest = append(extents, extent), rest[n:]
	}
	return extents
}

func (e *entry) shape() []int {
	var extents [gpumem.MaxRank]uint64
	shape := make([]int, e.rank)
	for i, extent := range e.appendExtents(extents[:0]) {
		shape[i] = int(min(extent, math.MaxInt))
	}
	return shape
}

// check compares the shape and type with the offsets.
func (e *entry) check() error {
	if e.rank > gpumem.MaxRank {
		return fmt.Errorf("its rank is %d, and the most is %d; save it with fewer dimensions", e.rank, gpumem.MaxRank)
	}
	if e.end < e.begin {
		return fmt.Errorf("its data_offsets [%d, %d] run backwards", e.begin, e.end)
	}
	// The order of multiplication is the reference reader's, so the same empty shapes overflow.
	var factors [gpumem.MaxRank + 1]uint64
	size := uint64(1)
	for _, factor := range append(e.appendExtents(factors[:0]), uint64(e.dtype.Bits())) {
		var high uint64
		if high, size = bits.Mul64(size, factor); high != 0 {
			return fmt.Errorf("the size of %s overflows", e.layout())
		}
	}
	if size%8 != 0 {
		return fmt.Errorf("%s ends inside a byte, which the format forbids", e.layout())
	}
	if size/8 != e.end-e.begin {
		return fmt.Errorf("%s needs %d bytes, and its data_offsets span %d", e.layout(), size/8, e.end-e.begin)
	}
	return nil
}

func (e *entry) layout() string { return fmt.Sprint(TypeName(e.dtype), " ", e.appendExtents(nil)) }
