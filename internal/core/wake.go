package core

import (
	"context"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/pool"
	"github.com/gpumem/gpumem/internal/timeline"
)

// Wake puts memory, and the saved contents, behind every buffer again. If it fails, the allocator is asleep as
// before. A patient one waits for room as AllocWait does.
func (a *Allocator) Wake(ctx context.Context, patient bool) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if err := ctx.Err(); err != nil || !a.asleep.Load() {
		return err
	}
	p := pursuit{claims: []claim{{a, a.liveSize()}}, patient: patient}
	// The turn is not held while waiting, where it would block an evictor that puts this allocator to sleep.
	p.try = func() (*Allocator, error) {
		p.claims[0].size = a.liveSize() // Buffers can be freed during the wait.
		return a, a.inSleepTurn(ctx, func(context.Context) error { return a.wakeIfAsleep() })
	}
	return p.run(ctx)
}

func (a *Allocator) wakeIfAsleep() error {
	if !a.asleep.Load() {
		return nil
	}
	if err := a.restore(); err != nil {
		return err
	}
	a.sleep.saved = nil
	a.dropCopyUnlessKept()
	a.pool.Thaw()
	a.asleep.Store(false)
	return nil
}

func (a *Allocator) liveSize() (size int) {
	for _, extent := range a.pool.Live() {
		size += extent.Size
	}
	return size
}

// restore copies each extent back while the next is being mapped.
func (a *Allocator) restore() error {
	var s *Stream
	done := func() {}
	err := a.pool.Refill(func(extent pool.Extent) error {
		if len(a.sleep.saved) == 0 {
			return nil
		}
		if s == nil {
			errand, finish, err := a.dev.errand()
			if err != nil {
				return err
			}
			s, done = errand, finish
		}
		return s.copyOnDevice(driver.Rows{Dst: extent.Addr, Src: a.sleep.copyOf(extent.Addr), Width: extent.Size, Count: 1})
	})
	if err == nil && s != nil {
		err = settle([]timeline.Mark{s.line.Now()})
	}
	done()
	if err == nil {
		err = a.dev.latch.Err()
	}
	if err != nil {
		_ = insist(a.pool.DropAll) // What stays mapped is used by the next try, and the first error says more.
	}
	return err
}
