package userbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/nccl"
)

// AllReduce queues replacing x, on every rank, with its sum over the ranks. x is all or part of an acquired buffer,
// the same on every rank, and may be freed as soon as the call returns. Both back ends sum float32, float16 and
// bfloat16.
//
// Over NCCL, ctx covers the work until it has finished, as in nccl.Comm.Queue.
func (p *Pool) AllReduce(ctx context.Context, s *gpumem.Stream, x gpumem.Tensor) error {
	slot, err := p.checkAllReduce(ctx, (*core.Stream)(s), x)
	switch {
	case err != nil || x.Len() == 0:
		return fail("all-reduce", err)
	case slot.Memory != nil:
		return slot.Memory.AllReduce(s, x)
	}
	return p.cfg.Comm.Queue(ctx, s, nccl.AllReduce(x, x, nccl.Sum))
}

func (p *Pool) checkAllReduce(ctx context.Context, s *core.Stream, x gpumem.Tensor) (slot Slot, err error) {
	_, err = p.table()
	if err = cmp.Or(err, callargs.CheckContext(ctx)); err != nil {
		return Slot{}, err
	}
	var offset int
	if x.Len() == 0 { // It has no address, and so no slot.
		_, err = core.Handle(x.Buffer()).Buffer().Addr()
	} else {
		slot, offset, err = p.locate(x.Buffer())
	}
	if err = cmp.Or(err, p.checkStream(s)); p.cfg.Checked {
		err = p.compare(ctx, fmt.Sprintf("an all-reduce of %d %v at byte %d of slot %d", x.Len(), x.DType(), offset, slot.Index), err)
	}
	return slot, err
}

// Peers returns, by rank, a view of the bytes that match b in each rank's slot. b is all or part of an acquired
// buffer, and the views go stale with it. Over NCCL the error wraps errors.ErrUnsupported.
//
// All ranks must call it. It queues a barrier on s, so later work there sees what each rank queued before its own
// call. The slot's next acquire queues another, so no rank reuses the slot under work on these views.
func (p *Pool) Peers(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]gpumem.Buffer, error) {
	if err := p.lock(ctx); err != nil {
		return nil, fail("peers", err)
	}
	defer p.unlock()
	views, err := p.expose(ctx, s, b)
	return views, fail("peers", err)
}

func (p *Pool) expose(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]gpumem.Buffer, error) {
	if p.cfg.Comm != nil {
		return nil, fmt.Errorf("%w: NCCL does not map the other ranks' windows; leave Comm out to use multicast memory", errors.ErrUnsupported)
	}
	slot, offset, err := p.locate(b)
	if err == nil {
		_, err = b.Ptr(s) // Puts s, and so the barrier, after the slot's earlier users.
	}
	if p.cfg.Checked {
		err = p.compare(ctx, fmt.Sprintf("the peers of %d bytes at byte %d of slot %d", b.Len(), offset, slot.Index), err)
	}
	if err != nil {
		return nil, err
	}
	blocks, err := slot.Memory.PeerPtrs()
	if err != nil {
		return nil, err
	}
	views := make([]gpumem.Buffer, len(blocks))
	for rank, block := range blocks {
		view, err := p.slotTable.ViewAt(slot.Index, block+uintptr(slot.Offset+offset), b.Len())
		if err != nil {
			return nil, err
		}
		views[rank] = gpumem.Buffer(view.Handle())
	}
	if err := slot.Memory.Barrier(s); err != nil {
		return nil, err
	}
	p.slots[slot.Index].exposed = true
	return views, nil
}
