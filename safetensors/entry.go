package safetensors

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/elemtext"
)

// fields is what a header says of one tensor.
type fields struct {
	dtype      dtype.Type
	rank       int
	extents    [core.MaxRank]uint64 // only the first MaxRank are kept
	begin, end uint64
}

// entry is a tensor's name and fields in 32 bytes and one string.
//
// The packing keeps an untrusted header from costing more than 3 times its length in memory. In BenchmarkLargestHeader,
// 100 MB that list 3.9 million tensors leave 178 MB live, against 311 MB as plain structs with a slice for the shape.
// With the text of the header, that is 2.8 times its length against 4.1.
type entry struct {
	packed string // the name, and then as varints the size, the rank and the extents
	begin  uint64 // from the start of the data as parsed, and of the file once checked
	origin int32  // its index in the header during readHeader, and afterwards that of its shard in the model
	tail   uint8  // the bytes of packed that follow the name
	dtype  dtype.Type
}

func (f *fields) dims() []uint64 { return f.extents[:min(f.rank, core.MaxRank)] }

func (f *fields) pack(name []byte, place int) entry {
	tail := make([]byte, 0, (2+core.MaxRank)*binary.MaxVarintLen64)
	tail = binary.AppendUvarint(tail, f.end-f.begin)
	tail = binary.AppendUvarint(tail, uint64(f.rank))
	for _, extent := range f.dims() {
		tail = binary.AppendUvarint(tail, extent)
	}
	return entry{packed: string(name) + string(tail), begin: f.begin, origin: int32(place), tail: uint8(len(tail)), dtype: f.dtype}
}

func (e *entry) unpack() fields {
	rest := []byte(e.packed[len(e.name()):])
	next := func() uint64 {
		value, n := binary.Uvarint(rest)
		rest = rest[n:]
		return value
	}
	f := fields{dtype: e.dtype, begin: e.begin, end: e.begin + next(), rank: int(next())}
	for i := range f.dims() {
		f.extents[i] = next()
	}
	return f
}

func (e *entry) name() string { return e.packed[:len(e.packed)-int(e.tail)] }

func (e *entry) end() uint64 {
	size, _ := binary.Uvarint([]byte(e.packed[len(e.name()):]))
	return e.begin + size
}

func (e *entry) size() int { return int(e.end() - e.begin) }

func (e *entry) shape() []int {
	f := e.unpack()
	shape := make([]int, f.rank)
	for i, extent := range f.dims() {
		shape[i] = int(min(extent, math.MaxInt))
	}
	return shape
}

// check compares the shape and type with the offsets.
func (f *fields) check() error {
	if f.rank > core.MaxRank {
		return fmt.Errorf("its rank is %d, and the most is %d; save it with fewer dimensions", f.rank, core.MaxRank)
	}
	if f.end < f.begin {
		return fmt.Errorf("its data_offsets [%d, %d] run backwards", f.begin, f.end)
	}
	// Multiply in the same order as the safetensors library, so that both refuse the same empty shapes as overflowing.
	var factors [core.MaxRank + 1]uint64
	size := uint64(1)
	for _, factor := range append(append(factors[:0], f.dims()...), uint64(f.dtype.Bits())) {
		var high uint64
		if high, size = bits.Mul64(size, factor); high != 0 {
			return fmt.Errorf("the size of %s overflows", f.layout())
		}
	}
	if size%8 != 0 {
		return fmt.Errorf("%s ends inside a byte, which the format forbids", f.layout())
	}
	if size/8 != f.end-f.begin {
		return fmt.Errorf("%s needs %d bytes, and its data_offsets span %d", f.layout(), size/8, f.end-f.begin)
	}
	return nil
}

func (f *fields) layout() string {
	return fmt.Sprint(elemtext.SafetensorsName(f.dtype), " ", slices.Clone(f.dims()))
}
