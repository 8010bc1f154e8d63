package userbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/ranks"
)

// Close waits for every rank's work on the pool, and gives all its memory back. It is collective. Buffers that were
// still acquired go stale, and are reported with gpumem.ErrLeak.
//
// While a Hold, a Retain or a graph keeps a buffer on any rank, all get gpumem.ErrBusy and the pool stays open.
// If the group has failed, Close returns that error, and the memory is released once the work on it has ended.
// Closing again, or closing nil, does nothing.
//
// A rank that leaves early calls Group.Fail first, or closes only its device, since the others may be waiting for it.
func (p *Pool) Close(ctx context.Context) error {
	err := p.lock(ctx)
	if errors.Is(err, errClosed) || errors.Is(err, errNoPool) {
		return nil
	} else if err != nil {
		return fail("close", err)
	}
	defer p.unlock()
	p.group.Ending()
	kept, err := ranks.Gather(ctx, p.group, "userbuf close", p.kept(), nil)
	if err != nil {
		err = p.group.Fail(err)
	} else if rank := slices.Index(kept, true); rank >= 0 {
		return fail("close", fmt.Errorf("%w: rank %d has a Hold, Retain, export, graph or transfer on a buffer; end that first", gpumem.ErrBusy, rank))
	}
	return fail("close", cmp.Or(err, p.release(ctx)))
}

func (p *Pool) kept() bool {
	viewKept := func(sl *slab) bool { return sl.memory != nil && sl.local.Kept() }
	return p.slotTable.Counts().Kept > 0 || slices.ContainsFunc(*p.slabs.Load(), viewKept)
}

// release frees the slabs and closes the pool's group. The caller holds p.sem.
func (p *Pool) release(ctx context.Context) error {
	kept := p.slotTable.Counts().Kept > 0
	slabs, leak := p.shutDown()
	var err error
	for _, sl := range slabs {
		err = cmp.Or(err, p.closeSlab(ctx, sl))
	}
	if err == nil && !kept { // Otherwise memory is still on its way back, and the device closes the allocator.
		err = p.windows.Close()
	}
	p.unhookJob()
	return cmp.Or(err, p.group.Close(), leak)
}

// shutDown ends all use of the pool. It returns the slabs oldest first, which is the same order on every rank.
func (p *Pool) shutDown() (slabs []*slab, leak error) {
	slabs = slices.SortedFunc(slices.Values(*p.slabs.Swap(nil)), func(a, b *slab) int { return a.first - b.first })
	p.slots = nil
	p.unhookDev()
	if err := p.group.Err(); err != nil {
		p.slotTable.Fail(err) // The callback may not have run yet.
	}
	if inUse := p.slotTable.Clear(); inUse > 0 {
		leak = fmt.Errorf("%w: %d of the pool's buffers", gpumem.ErrLeak, inUse)
	}
	return slabs, leak
}

func (p *Pool) closeSlab(ctx context.Context, sl *slab) error {
	if sl.memory != nil {
		return sl.memory.Close(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, p.group.Timeout())
	defer cancel()
	var err error
	for _, mark := range sl.local.Marks() {
		err = cmp.Or(err, mark.AwaitPastCapture(ctx))
	}
	if err == nil {
		err = sl.window.Close(ctx)
	}
	if err != nil {
		err = p.group.Fail(err) // That aborts the communicator, which lets go of the window.
	}
	return cmp.Or(err, sl.local.Free())
}

// closeWithDevice is not collective. The device goes on to close the multicast memory, or the communicator.
func (p *Pool) closeWithDevice() error {
	if p.slotTable.Counts().Held > 0 {
		return fail("close", fmt.Errorf("%w: a buffer is held; release each Hold and export first", gpumem.ErrBusy))
	}
	if p.group.Size() > 1 && p.slabs.Load() != nil {
		// Before the lock, which a call that waits for another rank may hold.
		_ = p.group.Fail(errors.New("it closed its device before its user buffers"))
	}
	if p.lock(context.Background()) != nil {
		return nil //nolint:nilerr // It has closed meanwhile.
	}
	defer p.unlock()
	slabs, leak := p.shutDown()
	for _, sl := range slabs {
		if sl.window != nil {
			_ = sl.local.Free() // The registration holds it until the communicator closes.
		}
	}
	// The group is left to close with its parent: the slabs still watch it.
	p.unhookJob()
	return fail("close", leak)
}
