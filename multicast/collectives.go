package multicast

import (
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
)

// AllReduce queues replacing x, on every rank, with its sum over the ranks. x holds float32, float16 or bfloat16, and
// lies anywhere inside [Memory.Local], or inside that of other memory of the same group. All ranks give the same place, type
// and length.
//
// The sum is accumulated in float32 and rounded once, and has the same bits on every rank. The [Peer] path adds in
// the order of the ranks, and the [Switch] in an order of its own.
func (m *Memory) AllReduce(s *gpumem.Stream, x gpumem.Tensor) error {
	return fail(opAllReduce.String(), m.onTensor(s, x, opAllReduce, 0))
}

// Broadcast queues a copy of root's x to every other rank's. x is of any type, and otherwise as for AllReduce.
func (m *Memory) Broadcast(s *gpumem.Stream, x gpumem.Tensor, root int) error {
	return fail(opBroadcast.String(), m.onTensor(s, x, opBroadcast, root))
}

// AllGather queues filling x on every rank. x is as many equal parts as there are ranks, and rank r has filled part r.
// It is of any type, and otherwise as for AllReduce.
func (m *Memory) AllGather(s *gpumem.Stream, x gpumem.Tensor) error {
	return fail(opAllGather.String(), m.onTensor(s, x, opAllGather, 0))
}

func (m *Memory) onTensor(s *gpumem.Stream, x gpumem.Tensor, op operation, root int) error {
	var w work
	if err := w.begin(m, s); err != nil {
		return err
	}
	defer w.end()
	o, err := w.operandOf(x, core.Write)
	if err != nil {
		return err
	}
	c := o.callOn(op, x)
	c.root = root
	if err := w.checkCall(c); err != nil {
		return err
	}
	if w.ranks == 1 {
		return nil
	}
	return w.collective(c, func(b kernels.Barrier) kernels.Call {
		switch op {
		case opAllReduce:
			return w.sum(c, o.blocks(), b)
		case opBroadcast:
			return w.broadcast(c, o.blocks(), b)
		default:
			return w.gather(c, o.blocks(), b)
		}
	})
}

func (r *region) checkCall(c call) error {
	switch {
	case c.op == opAllReduce && !kernels.CanSum(c.elem):
		return fmt.Errorf("the tensor holds %v; sums are of float32, float16 or bfloat16", c.elem)
	case c.op == opAllGather && (c.count%r.ranks != 0 || c.count/r.ranks%8*c.elem.Bits()%8 != 0):
		return fmt.Errorf("%d elements of %v do not make %d equal parts of whole bytes", c.count, c.elem, r.ranks)
	}
	return r.checkRank(c.root)
}

// share is this rank's place among those that run a kernel, or -1. With a barrier in the kernel, all do.
func (r *region) share(b kernels.Barrier) (index, of int) {
	if b.Area != 0 {
		return r.rank, r.ranks
	}
	return r.workers.index, r.workers.size
}

// grid suits size bytes. With a barrier, all ranks must give the same.
func (r *region) grid(size int, b kernels.Barrier) driver.Shape {
	const fillsLargeGPU = 2048
	if b.Area == 0 {
		return kernels.Grid(size, fillsLargeGPU)
	}
	return kernels.Grid(size, r.mostBlocks)
}

// wholeSums is in for a kernel in which every rank sums the same elements. A switch may add in another order for each, which
// with two ranks makes no difference.
func wholeSums(in kernels.Blocks) kernels.Blocks {
	in.Switch = in.Switch && in.Ranks == 2
	return in
}

func (r *region) sum(c call, in kernels.Blocks, b kernels.Barrier) kernels.Call {
	if b.Area != 0 && c.size <= r.info.OneShotLimit && (c.offset|c.size)%kernels.VectorSize == 0 {
		return r.kernels.SumOneShot(c.elem, r.grid(c.size, b), wholeSums(in), c.size, b)
	}
	index, of := r.share(b)
	edge := func(index int) int {
		if index <= 0 {
			return 0
		}
		return min(bytesize.RoundUp(c.offset+index*c.size/of, alignment)-c.offset, c.size)
	}
	start, end := edge(index), edge(index+1)
	if b.Area == 0 && start == end {
		return kernels.Call{}
	}
	return r.kernels.SumTwoShot(c.elem, r.grid(c.size/of, b), in.At(start), end-start, b)
}

func (r *region) broadcast(c call, in kernels.Blocks, b kernels.Barrier) kernels.Call {
	parts := 0
	if b.Area == 0 && r.rank != r.workers.workerOf[c.root] {
		return kernels.Call{}
	} else if b.Area == 0 || r.rank == c.root {
		parts = 1
	}
	return r.kernels.Spread(r.grid(c.size, b), in, c.size, c.root, parts, b)
}

func (r *region) gather(c call, in kernels.Blocks, b kernels.Barrier) kernels.Call {
	index, of := r.share(b)
	if index < 0 {
		return kernels.Call{}
	}
	part, first, end := c.size/r.ranks, index*r.ranks/of, (index+1)*r.ranks/of
	return r.kernels.Spread(r.grid(part, b), in.At(first*part), part, first, end-first, b)
}
