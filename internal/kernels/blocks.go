package kernels

import (
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	// VectorSize is the bytes that a thread moves at once.
	VectorSize  = 16
	mostThreads = 1024
	// BlockBytes is the most that one block of threads covers without a loop.
	BlockBytes = mostThreads * VectorSize
)

// Blocks is the same place in the block of each rank.
type Blocks struct {
	Start uintptr // in rank 0's
	// Stride is the bytes from one block to the next, a multiple of VectorSize.
	Stride, Ranks int
	// Switch goes through a multicast mapping that follows the last block, and adds in an order of the hardware's.
	Switch bool
}

// At is offset bytes further on.
func (b Blocks) At(offset int) Blocks {
	b.Start += uintptr(offset)
	return b
}

const rangeParams = 5 + barrierParams

// Grid has a thread for each vector of size bytes, as far as mostBlocks allows. Beyond that, threads loop.
func Grid(size, mostBlocks int) driver.Shape {
	const usualThreads = 256
	vectors := max(bytesize.RoundUp(size, VectorSize)/VectorSize, 1)
	blocks := min((vectors-1)/usualThreads+1, mostBlocks)
	if threads := bytesize.RoundUp((vectors-1)/blocks+1, warpSize); threads <= mostThreads {
		return driver.Line(blocks, threads)
	}
	return driver.Line(blocks, mostThreads)
}

func rangeCall(k *Kernel, shape driver.Shape, in Blocks, size int, b Barrier) Call {
	call := Call{Kernel: k, Shape: shape}
	call.add(uint64(in.Start), uint64(size), uint64(in.Stride), uint64(in.Ranks), wordOf(in.Switch))
	b.addTo(&call)
	return call
}

// CanSum reports whether the sums take a type.
func CanSum(elem dtype.Type) bool { return elem == dtype.Float32 || CanNorm(elem) }

// SumTwoShot replaces a range in every block with its sum over the blocks. Each rank gives its own share as the range.
func (c *Collectives) SumTwoShot(elem dtype.Type, shape driver.Shape, share Blocks, size int, b Barrier) Call {
	return rangeCall(c.twoShot[elem], shape, share, size, b)
}

// SumOneShot does that in this rank's block alone, and all ranks give the whole range. It needs a barrier, a range of
// aligned vectors, and a thread for each.
func (c *Collectives) SumOneShot(elem dtype.Type, shape driver.Shape, whole Blocks, size int, b Barrier) Call {
	return rangeCall(c.oneShot[elem], shape, whole, size, b)
}

// Spread copies adjacent parts of size bytes. The nth goes from the block of rank first + n to all the others.
func (c *Collectives) Spread(shape driver.Shape, in Blocks, size, first, parts int, b Barrier) Call {
	call := rangeCall(c.spread, shape, in, size, b)
	call.add(uint64(first), uint64(parts))
	return call
}

func readRange(r *argReader) (in Blocks, size int, b *twinBarrier) {
	in.Start, size, in.Stride, in.Ranks, in.Switch = r.addr(), r.int(), r.int(), r.int(), r.word() != 0
	return in, size, readBarrier(r, in.Ranks)
}

func (b Blocks) bytes(rank, size int) []byte {
	return driver.Bytes(b.Start+uintptr(rank*b.Stride), size)
}

func (b Blocks) storeToAll(data []byte) {
	for rank := range b.Ranks {
		copy(b.bytes(rank, len(data)), data)
	}
}

// sum fills result with the sum over the ranks. It needs a float32 of scratch for each element.
func (f *format) sum(result []byte, in Blocks, scratch []float32) {
	sums := scratch[:len(result)/f.width]
	f.widen(sums, in.bytes(0, len(result)))
	for rank := 1; rank < in.Ranks; rank++ {
		f.add(sums, in.bytes(rank, len(result)))
	}
	f.narrow(result, sums)
}

func (f *format) twoShotTwin(args *driver.Args) {
	in, size, barrier := readRange(&argReader{args: args})
	if !barrier.enter() {
		return
	}
	const run = 4096
	result, scratch := make([]byte, run), make([]float32, run/f.width)
	for offset := 0; offset < size; offset += run {
		part := result[:min(run, size-offset)]
		f.sum(part, in.At(offset), scratch)
		in.At(offset).storeToAll(part)
	}
	barrier.leave()
}

func (f *format) oneShotTwin(args *driver.Args) {
	in, size, barrier := readRange(&argReader{args: args})
	if !barrier.enter() {
		return
	}
	result := make([]byte, size)
	f.sum(result, in, make([]float32, size/f.width))
	barrier.leave()
	copy(in.bytes(barrier.Rank, size), result)
}

func spreadTwin(args *driver.Args) {
	r := argReader{args: args}
	in, size, barrier := readRange(&r)
	first, parts := r.int(), r.int()
	if !barrier.enter() {
		return
	}
	for part := range parts {
		for rank := range in.Ranks {
			if at, root := in.At(part*size), first+part; rank != root {
				copy(at.bytes(rank, size), at.bytes(root, size))
			}
		}
	}
	barrier.leave()
}
