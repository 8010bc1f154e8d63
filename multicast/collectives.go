package multicast

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/ranks"
)

// AllReduce queues replacing x, on every rank, with its sum over the ranks. x holds float32, float16 or bfloat16, and
// lies anywhere inside [Memory.Local]; all ranks give the same offset, type and length.
//
// The sum is accumulated in float32 and rounded once, and has the same bits on every rank. The [Peer] path adds in
// the order of the ranks, and the [Switch] in an order of its own.
func (m *Memory) AllReduce(s *gpumem.Stream, x gpumem.Tensor) error {
	return m.onTensor(s, x, call{op: opAllReduce})
}

// Broadcast queues a copy of root's x to every other rank's. x is of any type, and otherwise as for AllReduce.
func (m *Memory) Broadcast(s *gpumem.Stream, x gpumem.Tensor, root int) error {
	return m.onTensor(s, x, call{op: opBroadcast, root: root})
}

// AllGather queues filling x on every rank. x is as many equal parts as there are ranks, and rank r has filled part r.
// It is of any type, and otherwise as for AllReduce.
func (m *Memory) AllGather(s *gpumem.Stream, x gpumem.Tensor) error {
	return m.onTensor(s, x, call{op: opAllGather})
}

type operation uint8

const (
	opBarrier operation = iota
	opAllReduce
	opBroadcast
	opAllGather
	opEnd
)

func (o operation) String() string {
	return [...]string{"barrier", "all-reduce", "broadcast", "all-gather", "Close or Resize"}[o]
}

// call is what the ranks must agree on in a barrier or a collective.
type call struct {
	op                  operation
	elem                dtype.Type
	offset, size, count int
	root                int
}

func (c call) String() string {
	if c.op == opBarrier || c.op == opEnd {
		return c.op.String()
	}
	text := fmt.Sprintf("%v of %d %v at byte %d", c.op, c.count, c.elem, c.offset)
	if c.op == opBroadcast {
		text += fmt.Sprintf(" from rank %d", c.root)
	}
	return text
}

// digest hashes the call together with history, the digest of the earlier calls.
func (c call) digest(history uint32) uint32 {
	const golden = 0x9e3779b97f4a7c15
	h := uint64(history)
	for _, field := range [...]int{int(c.op) + 1, int(c.elem), c.offset, c.count, c.root} {
		h = (h ^ uint64(field)) * golden
		h ^= h >> 32
	}
	return uint32(h)
}

func (m *Memory) onTensor(s *gpumem.Stream, x gpumem.Tensor, c call) error {
	return fail(c.op.String(), m.queue(s, func(r *region, s *core.Stream) error {
		ref, err := core.Handle(x.Buffer()).Buffer().Acquire(s, core.Write)
		if err != nil {
			return err
		}
		defer ref.Release()
		c.elem, c.count, c.size = x.DType(), x.Len(), ref.Size
		if c.size > 0 {
			c.offset = int(ref.Addr - r.block(r.rank))
		}
		if err := r.checkCall(c); err != nil {
			return err
		}
		return r.collective(s, c)
	}))
}

func (r *region) checkCall(c call) error {
	switch {
	case c.offset < 0 || c.offset > r.size-c.size:
		return errors.New("the tensor does not lie inside this rank's block; copy it into a view of Local")
	case c.op == opAllReduce && r.kernels.Sum[c.elem] == nil:
		return fmt.Errorf("the tensor holds %v; sums are of float32, float16 or bfloat16", c.elem)
	case c.op == opAllGather && (c.count%r.ranks != 0 || c.count/r.ranks%8*c.elem.Bits()%8 != 0):
		return fmt.Errorf("%d elements of %v do not make %d equal parts of whole bytes", c.count, c.elem, r.ranks)
	}
	return r.checkRank(c.root)
}

// collective queues at most one kernel. The barrier before it waits for every rank's input, and the one after it for
// every part of the result.
func (r *region) collective(s *core.Stream, c call) error {
	r.barriers.mu.Lock()
	defer r.barriers.mu.Unlock()
	if err := r.countCall(c); err != nil {
		return r.fail(err)
	}
	err := r.barrier(s)
	if err == nil && c.size > 0 && r.ranks > 1 {
		if err = r.launchShare(s, c); err == nil {
			err = r.barrier(s)
		}
	}
	return r.failIf(err)
}

// countCall numbers the call, and compares it with those of the other ranks that have come this far. The caller holds
// barriers.mu.
func (r *region) countCall(c call) error {
	ending := call{op: opEnd}.digest(r.history)
	r.calls, r.history = r.calls+1, c.digest(r.history)
	if r.shared == nil {
		return nil
	}
	other, differs := r.shared.compare(r.rank, r.calls, r.history)
	if !differs {
		return nil
	}
	theirs := "something else"
	if r.shared.digest(other, r.calls).Load() == packDigest(r.calls, ending) {
		theirs = opEnd.String()
	}
	return fmt.Errorf("%w: call %d on the memory is %v on rank %d, and %s on rank %d", ranks.ErrMismatch, r.calls, c, r.rank, theirs, other)
}

// announceEnd counts a Close or Resize as a call. A rank that returns early through a deferred Close would otherwise
// wait for the others to close, while they wait for its part in a collective.
func (r *region) announceEnd() {
	if r.err() != nil {
		return // A rank that does not know of the failure yet would report a mismatch in its place.
	}
	r.barriers.mu.Lock()
	defer r.barriers.mu.Unlock()
	var err error
	r.withWords(func() { err = r.countCall(call{op: opEnd}) })
	_ = r.failIf(err) // The caller's next call of the group reports it.
}

func (r *region) barrier(s *core.Stream) error {
	return r.storeAndWait(s.Timeline(), &r.barriers, barrierWord, r.others, r.others)
}

// launchShare queues this rank's share of the collective's kernel, if it has one.
func (r *region) launchShare(s *core.Stream, c call) error {
	index, workers := r.workers.index, r.workers.size
	switch {
	case index < 0:
		return nil
	case c.op == opAllGather:
		part, first, end := c.size/r.ranks, index*r.ranks/workers, (index+1)*r.ranks/workers
		return r.spread(s, c.offset+first*part, part, first, end-first)
	case c.op == opBroadcast && r.workers.workerOf[c.root] == r.rank:
		return r.spread(s, c.offset, c.size, c.root, 1)
	case c.op == opAllReduce:
		edge := func(index int) int {
			if index == 0 {
				return c.offset
			}
			return min(bytesize.RoundUp(c.offset+index*c.size/workers, alignment), c.offset+c.size)
		}
		if start, end := edge(index), edge(index+1); start < end {
			return r.launch(s, r.kernels.Sum[c.elem], start, end-start)
		}
	}
	return nil
}

func (r *region) launch(s *core.Stream, k *kernels.Kernel, offset, size int) error {
	return ops.LaunchBuiltin(s, k, kernels.CollectiveShape(size),
		uint64(r.base)+uint64(offset), uint64(size), uint64(r.stride), uint64(r.ranks))
}

func (r *region) spread(s *core.Stream, offset, size, first, parts int) error {
	return ops.LaunchBuiltin(s, r.kernels.Spread, kernels.CollectiveShape(size),
		uint64(r.base)+uint64(offset), uint64(size), uint64(r.stride), uint64(r.ranks), uint64(first), uint64(parts))
}
