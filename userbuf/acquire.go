package userbuf

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// holdWait is how long an acquire waits for a hold on its slot to end.
const holdWait = 2 * time.Second

// Acquire takes size bytes, aligned to 256 and not cleared, for use in the order of s. Free releases them.
//
// If no slot is free the pool grows. That is collective, is bounded by ctx, fails on all ranks or none, and on a GPU
// may wait for all the work on the device. Otherwise the call waits for no rank and no stream.
//
// If a Hold, a Retain, an export or a graph still keeps the slot after two seconds, the error wraps gpumem.ErrBusy.
//
// Inside a capture the pool cannot grow, and the slot is reserved: until the graph closes, only that capture and others of
// the same gpumem.GraphPool get it again.
//
// A failed acquire takes nothing: to keep in step with ranks where it worked, repeat it or fail the group.
func (p *Pool) Acquire(ctx context.Context, s *gpumem.Stream, size int) (gpumem.Buffer, error) {
	b, err := p.acquire(ctx, (*core.Stream)(s), size, "", nil)
	return gpumem.Buffer(b.Handle()), fail("acquire", err)
}

// AcquireTensor is [Pool.Acquire] for a tensor.
func (p *Pool) AcquireTensor(ctx context.Context, s *gpumem.Stream, t dtype.Type, dims ...int) (gpumem.Tensor, error) {
	size, invalid := core.TensorSize(t, dims)
	var layout string
	if p != nil && p.cfg.Checked {
		layout = fmt.Sprintf(" of %v %v", t, slices.Clone(dims))
	}
	b, err := p.acquire(ctx, (*core.Stream)(s), size, layout, invalid)
	if err != nil {
		return gpumem.Tensor{}, fail("acquire", err)
	}
	x, err := gpumem.AsTensor(gpumem.Buffer(b.Handle()), t, dims...)
	if err != nil {
		_ = b.Free() // Only a Close refuses, and that has freed it.
	}
	return x, err
}

func (p *Pool) acquire(ctx context.Context, s *core.Stream, size int, layout string, invalid error) (core.Buffer, error) {
	if err := p.lock(ctx); err != nil {
		return core.Buffer{}, err
	}
	defer p.unlock()
	if err := p.group.Err(); err != nil {
		return core.Buffer{}, err
	}
	var request core.SlotRequest
	err := p.checkStream(s)
	if err == nil {
		request, err = p.slotTable.Request(s)
		defer request.End()
	}
	index, kept := p.slotTable.FirstFree(request)
	if err = cmp.Or(invalid, err, p.checkSize(size)); err == nil && kept {
		index, err = p.awaitHold(ctx, request)
	}
	full := index == len(p.slots)
	if err == nil && full && request.Captured() {
		return core.Buffer{}, p.compareIfChecked(ctx, "an acquire in a capture", fmt.Errorf(
			"%w, in which the pool cannot grow, and all %d slots are in use or reserved for other graphs; raise MinSlots", gpumem.ErrCapturing, index))
	}
	if full || p.cfg.Checked {
		err = p.compare(ctx, p.describeAcquire(index, size, layout), err)
	}
	if err == nil && full {
		err = p.grow(ctx)
	}
	if err == nil {
		err = p.orderAfterUsers(index, s, request)
	}
	if err != nil {
		return core.Buffer{}, err
	}
	return p.slotTable.Assign(index, request, size), nil
}

func (p *Pool) checkSize(size int) error {
	if size < 0 || size > p.cfg.BufferSize {
		return fmt.Errorf("%d bytes were asked for; a buffer has from 0 to the pool's BufferSize of %d", size, p.cfg.BufferSize)
	}
	return nil
}

func (p *Pool) describeAcquire(index, size int, layout string) string {
	return fmt.Sprintf("an acquire of %d bytes%s at slot %d, with %d in use", size, layout, index, p.slotTable.Counts().InUse)
}

// awaitHold waits until nothing keeps the lowest free slot. It does not take a higher one, because the other ranks
// would not.
func (p *Pool) awaitHold(ctx context.Context, request core.SlotRequest) (int, error) {
	for waits, start := 0, time.Now(); ; waits++ {
		index, kept := p.slotTable.FirstFree(request)
		if !kept {
			return index, nil
		}
		if err := p.dev.Driver().Latch().Err(); err != nil {
			return index, err
		}
		if ctx.Err() != nil || time.Since(start) > holdWait {
			return index, fmt.Errorf("%w: slot %d comes next on every rank, but a Hold, Retain, export, graph or transfer has outlived its Free; "+
				"end that and acquire again, or free the buffer later", gpumem.ErrBusy, index)
		}
		spin.BackOff(waits)
	}
}

// orderAfterUsers orders s after the slot's earlier users. A collective ends with a barrier of its own, so only an
// exposed slot has users on other ranks.
func (p *Pool) orderAfterUsers(index int, s *core.Stream, request core.SlotRequest) error {
	follower, err := p.slotTable.Follow(index, request)
	if slot := &p.slots[index]; err == nil && slot.exposed {
		if err = p.coordinator().Barrier((*gpumem.Stream)(follower)); err == nil {
			slot.exposed = request.Captured() && follower == s // That graph may never be launched.
		}
	}
	return err
}
