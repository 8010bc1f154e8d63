package userbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
)

// AllReduce queues replacing x, on every rank, with its sum over the ranks. x is all or part of an acquired buffer,
// the same on every rank, and may be freed as soon as the call returns. Both back ends sum float32, float16 and
// bfloat16.
//
// Over NCCL, ctx covers the work until it has finished, as in nccl.Comm.Queue.
func (p *Pool) AllReduce(ctx context.Context, s *gpumem.Stream, x gpumem.Tensor) error {
	switch err := p.checkCollective(ctx, s, "an all-reduce", x); {
	case err != nil || x.Len() == 0:
		return fail("all-reduce", err)
	case p.cfg.Comm == nil:
		return p.coordinator().AllReduce(s, x)
	}
	return p.cfg.Comm.Queue(ctx, s, nccl.AllReduce(x, x, nccl.Sum))
}

// AllReduceNorm is multicast.Memory.AllReduceNorm. x, out and any BlockScales are all or part of acquired buffers. Over NCCL
// the error wraps errors.ErrUnsupported.
func (p *Pool) AllReduceNorm(ctx context.Context, s *gpumem.Stream, out, x gpumem.Tensor, norm multicast.Norm) error {
	operands := []gpumem.Tensor{x, out, norm.BlockScales}
	if !norm.BlockScales.DType().Valid() {
		operands = operands[:2]
	}
	if err := cmp.Or(p.checkCollective(ctx, s, "a norm", operands...), p.needMulticast("has no fused kernels")); err != nil {
		return fail("all-reduce and norm", err)
	}
	return p.coordinator().AllReduceNorm(s, out, x, norm)
}

// GatherResidual is multicast.Memory.GatherResidual, for a residual that is all or part of an acquired buffer.
func (p *Pool) GatherResidual(ctx context.Context, s *gpumem.Stream, residual gpumem.Tensor) error {
	if err := cmp.Or(p.checkCollective(ctx, s, "a gather", residual), p.needMulticast("has no fused kernels")); err != nil {
		return fail("gather of the residual", err)
	}
	return p.coordinator().GatherResidual(s, residual)
}

func (p *Pool) needMulticast(lack string) error {
	if p.Comm() == nil {
		return nil
	}
	return fmt.Errorf("%w: NCCL %s; leave Comm out to use multicast memory", errors.ErrUnsupported, lack)
}

func (p *Pool) checkCollective(ctx context.Context, s *gpumem.Stream, description string, operands ...gpumem.Tensor) error {
	_, err := p.table()
	if err = cmp.Or(err, callargs.CheckContext(ctx)); err != nil {
		return err
	}
	for _, x := range operands {
		var slot Slot
		var offset int
		var invalid error
		if x.Len() == 0 { // It has no address, and so no slot.
			_, invalid = core.Handle(x.Buffer()).Buffer().Addr()
		} else {
			slot, offset, invalid = p.locate(x.Buffer())
		}
		if err = cmp.Or(err, invalid); p.cfg.Checked {
			description += fmt.Sprintf(" of %d %v at byte %d of slot %d", x.Len(), x.DType(), offset, slot.Index)
		}
	}
	return p.compareIfChecked(ctx, description, cmp.Or(err, p.checkStream((*core.Stream)(s))))
}

// Peers returns, by rank, a view of the bytes that match b in each rank's slot. b is all or part of an acquired
// buffer, and the views go stale with it. Over NCCL the error wraps errors.ErrUnsupported.
//
// All ranks must call it. It queues a barrier on s, so later work there sees what each rank queued before its own
// call. The slot's next acquire queues another, so no rank reuses the slot under work on these views. A stream
// that is capturing is refused.
func (p *Pool) Peers(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]gpumem.Buffer, error) {
	if err := p.lock(ctx); err != nil {
		return nil, fail("peers", err)
	}
	defer p.unlock()
	views, err := p.expose(ctx, s, b)
	return views, fail("peers", err)
}

func (p *Pool) expose(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]gpumem.Buffer, error) {
	if err := p.needMulticast("does not map the other ranks' windows"); err != nil {
		return nil, err
	}
	slot, offset, err := p.locate(b)
	if err == nil && p.checkStream((*core.Stream)(s)) == nil && (*core.Stream)(s).Capturing() {
		err = fmt.Errorf("%w, and no barrier would keep its next launch from the other ranks' work on these views", gpumem.ErrCapturing)
	}
	if err == nil {
		_, err = b.Ptr(s) // Puts s, and so the barrier, after the slot's earlier users.
	}
	if p.cfg.Checked { // Only then is the text worth formatting.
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
	if err := p.coordinator().Barrier(s); err != nil {
		return nil, err
	}
	p.slots[slot.Index].exposed = true
	return views, nil
}
