package kernels

import (
	"math"
	"unsafe"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
)

// Collectives are kernels over one block for each rank. The blocks lie a stride apart, which is a multiple of 16.
// Each kernel first takes the address of a range in rank 0's block, its bytes, the stride and the number of ranks.
type Collectives struct {
	// Sum replaces the range in every block with the sum over the blocks.
	Sum map[dtype.Type]*Kernel
	// Spread also takes a first rank and a count of adjacent ranges. The nth goes from the nth of those ranks to all.
	Spread *Kernel
}

// The two families. Switch needs a multicast mapping after the last block, and adds in an order of the hardware's.
var (
	Peer   = defineCollectives("peer")
	Switch = defineCollectives("switch")
)

func defineCollectives(source string) Collectives {
	return Collectives{
		Sum: map[dtype.Type]*Kernel{
			dtype.Float32:  define(source, source+"_sum_f32", 4, sumTwin(addFloat32s, storeFloat32s)),
			dtype.Float16:  define(source, source+"_sum_f16", 4, halfTwin(dtype.F16.Float32, dtype.ToF16)),
			dtype.BFloat16: define(source, source+"_sum_bf16", 4, halfTwin(dtype.BF16.Float32, dtype.ToBF16)),
		},
		Spread: define(source, source+"_spread", 6, spreadTwin),
	}
}

// All lists the family's kernels.
func (c Collectives) All() []*Kernel {
	return []*Kernel{c.Sum[dtype.Float32], c.Sum[dtype.Float16], c.Sum[dtype.BFloat16], c.Spread}
}

// CollectiveShape suits a range of size bytes. Beyond enough blocks to fill a large GPU, threads loop.
func CollectiveShape(size int) driver.Shape {
	const threads, vector, mostBlocks = 256, 16, 2048
	return driver.Line(min(size/(threads*vector)+1, mostBlocks), threads)
}

// rankBlocks is the arguments that all the collectives take.
type rankBlocks struct{ start, size, stride, ranks int }

func rankBlocksOf(args *driver.Args) rankBlocks {
	return rankBlocks{int(args.Word(0)), int(args.Word(1)), int(args.Word(2)), int(args.Word(3))}
}

func (b rankBlocks) bytes(rank, offset, size int) []byte {
	return driver.Bytes(uintptr(b.start+rank*b.stride+offset), size)
}

// sumTwin makes the Go version of a sum kernel. add and narrow work on slices, since a call for each element would cost
// more than the sum.
func sumTwin[T any](add func(sums []float32, run []T), narrow func(run []T, sums []float32)) func(*driver.Args) {
	width, negativeZero := int(unsafe.Sizeof(*new(T))), math.Float32frombits(1<<31)
	return func(args *driver.Args) {
		b := rankBlocksOf(args)
		scratch := make([]float32, min(b.size/width, 2048))
		for offset := 0; offset < b.size; offset += len(scratch) * width {
			sums := scratch[:min(len(scratch), (b.size-offset)/width)]
			run := func(rank int) []T {
				return unsafe.Slice((*T)(unsafe.Pointer(&b.bytes(rank, offset, width)[0])), len(sums))
			}
			for i := range sums {
				sums[i] = negativeZero // Adding to it changes nothing, not even a zero's sign.
			}
			for rank := range b.ranks {
				add(sums, run(rank))
			}
			narrow(run(0), sums)
			for rank := 1; rank < b.ranks; rank++ {
				copy(run(rank), run(0))
			}
		}
	}
}

func addFloat32s(sums, run []float32) {
	for i, x := range run {
		sums[i] += x
	}
}

func storeFloat32s(run, sums []float32) {
	for i, sum := range sums {
		if run[i] = sum; math.IsNaN(float64(sum)) {
			run[i] = math.Float32frombits(math.MaxInt32)
		}
	}
}

func halfTwin[T ~uint16](widen func(T) float32, narrow func(float32) T) func(*driver.Args) {
	return sumTwin(func(sums []float32, run []T) {
		for i, x := range run {
			sums[i] += widen(x)
		}
	}, func(run []T, sums []float32) {
		for i, sum := range sums {
			if run[i] = narrow(sum); math.IsNaN(float64(sum)) {
				run[i] = math.MaxInt16
			}
		}
	})
}

func spreadTwin(args *driver.Args) {
	b, first := rankBlocksOf(args), int(args.Word(4))
	for part := range int(args.Word(5)) {
		for rank := range b.ranks {
			if root := first + part; rank != root {
				copy(b.bytes(rank, part*b.size, b.size), b.bytes(root, part*b.size, b.size))
			}
		}
	}
}
