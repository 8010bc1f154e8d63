package core

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/internal/mem/pool"
)

// Wake puts memory, and the saved contents, behind every buffer again. If it fails, the allocator is asleep as
// before. A blocking one waits for room as AllocWait does.
func (a *Allocator) Wake(ctx context.Context, blocking bool) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if err := ctx.Err(); err != nil || !a.asleep.Load() {
		return err
	}
	r := retrier{request: demands{{a, a.liveSize()}}, blocking: blocking}
	// The sleep lock is taken for each try only. Held through a wait, it would block an evictor that puts this allocator to sleep.
	r.try = func() (*Allocator, error) {
		r.request[0].size = a.liveSize() // Buffers can be freed during the wait.
		return a, a.withSleepLock(ctx, func(context.Context) error { return a.wakeIfAsleep(a.pages().Refill) })
	}
	return r.run(ctx)
}

// refiller is pool.Pool.Refill, or does the same in another way.
type refiller func(mapped func(pool.Extent) error) error

func (a *Allocator) wakeIfAsleep(refill refiller) error {
	if !a.asleep.Load() {
		return nil
	}
	if err := a.restore(refill); err != nil {
		return err
	}
	if a.sleep.copiedUnder == nil {
		a.sleep.saved = nil
	}
	a.dropCopyUnlessKept()
	a.pages().Thaw()
	a.sleep.resting.Store(false)
	a.asleep.Store(false)
	return nil
}

func (a *Allocator) liveSize() (size int) {
	for _, extent := range a.pages().Live() {
		size += extent.Size
	}
	return size
}

// restore copies each extent back while the next is being mapped.
func (a *Allocator) restore(refill refiller) error {
	copyBack, done := func(pool.Extent) error { return nil }, func() {}
	if len(a.sleep.saved) > 0 {
		s, finish, err := a.newCopyStream()
		if err != nil {
			return err
		}
		done, copyBack = finish, func(extent pool.Extent) error {
			return s.copyBytes(extent.Addr, a.sleep.copyOf(extent.Addr), extent.Size, HostToDevice)
		}
	}
	err := refill(copyBack)
	done()
	if err == nil {
		err = errors.Join(a.awaitCopies(), a.dev.latch.Err())
	}
	if err != nil {
		_ = a.dropPages() // What stays mapped is used by the next try, and the first error says more.
	}
	return err
}
