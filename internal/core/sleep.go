package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// ErrAsleep is documented in the root package.
var ErrAsleep = pool.ErrAsleep

// SleepOptions says what becomes of the contents.
type SleepOptions struct {
	Discard  bool
	KeepCopy bool
}

// sleepState is an allocator's state between Sleep and Wake.
type sleepState struct {
	queue waitQueue // one Sleep or Wake at a time; it guards the rest

	copy     uintptr // pinned memory, or 0
	copySize atomic.Int64
	keepCopy bool
	saved    []savedExtent // by address; empty if the contents were discarded
	freeing  sync.WaitGroup

	promised    atomic.Pointer[promise]
	copiedUnder *promise    // the one that held when the copy was made, if any did
	resting     atomic.Bool // it sleeps between turns
}

// savedExtent says where in the copy the pages from addr on are.
type savedExtent struct {
	addr         uintptr
	offset, size int
}

func (e savedExtent) end() uintptr { return e.addr + uintptr(e.size) }

// withSleepLock runs change with the device and the allocator open, and no other Sleep or Wake under way.
func (a *Allocator) withSleepLock(ctx context.Context, change func(context.Context) error) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if err := a.dev.Enter(); err != nil {
		return err
	}
	defer a.dev.Exit()
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(a.ctx, cancel)()
	var turn waitQueues
	turn.add(&a.sleep.queue)
	defer turn.leave()
	_, err := turn.enter(ctx)
	if err == nil {
		err = change(ctx)
	}
	if errors.Is(err, context.Canceled) && a.ctx.Err() != nil {
		return a.errClosed()
	}
	return err
}

// Sleep waits for the work on the allocator's buffers, and gives all its pages back. If it fails before the first
// page has gone, the allocator stays awake.
func (a *Allocator) Sleep(ctx context.Context, opts SleepOptions) error {
	return a.withSleepLock(ctx, func(ctx context.Context) error {
		defer a.notifyWaiters()
		if a.asleep.Load() {
			return a.dropPages()
		}
		if err := a.refuseNewUses(); err != nil {
			return err
		}
		a.pages().Freeze()
		holding := a.promise() // Read before the drain, which thus covers the work from before the promise.
		err := a.drain(ctx)
		if err == nil {
			a.noteDrained()
			err = a.saveAndDrop(a.pages().Live(), opts, holding)
		}
		if err != nil {
			a.pages().Thaw()
			a.asleep.Store(false)
			return err
		}
		if err := a.dropPages(); err != nil {
			return fmt.Errorf("it is asleep, but some pages could not be given back; Sleep again or Wake: %w", err)
		}
		return a.dev.latch.Err()
	})
}

// dropPages gives all pages back once the copies have finished. If that wait fails, they stay mapped.
func (a *Allocator) dropPages() error {
	if err := a.awaitCopies(); err != nil {
		return err
	}
	return errors.Join(tryThrice(a.pages().DropAll), a.releases.Retry())
}

func (a *Allocator) awaitCopies() error { return AwaitAll([]timeline.Mark{a.pages().Copying()}) }

func (a *Allocator) notifyWaiters() {
	a.dev.freed.Notify()
	a.cfg.Budget.Notify()
}

func (a *Allocator) refuseNewUses() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.cfg.Shareable && a.holds > 0 {
		return fmt.Errorf("%w: it has buffers that are published, held or mapped by another process", ErrBusy)
	}
	if err := errors.Join(a.errIfHeld(), a.requirePages("sleep")); err != nil {
		return err
	}
	a.asleep.Store(true)
	return nil
}

// drain waits for the calls that are still queueing work on the allocator's memory, and then for that work.
func (a *Allocator) drain(ctx context.Context) error {
	var users []timeline.Mark
	for _, sh := range a.allShards() {
		for waits := 0; ; waits++ {
			marks, quiet := sh.marksIfQuiet()
			if quiet {
				users = append(users, marks...)
				break
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			spin.BackOff(waits)
		}
	}
	// The strategy's marks are read last, so that they cover a buffer that was freed after its shard was visited.
	for _, m := range append(users, a.strategy.marks()...) {
		if err := m.AwaitPastCapture(ctx); err != nil {
			return err
		}
	}
	return nil
}

// marksIfQuiet covers all the work on the shard's buffers, unless a call has a ref on one.
func (sh *shard) marksIfQuiet() (marks []timeline.Mark, quiet bool) {
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	for _, e := range sh.entries {
		if e.refs > 0 {
			return nil, false
		}
		if e.base() == e && e.kept() {
			marks = append(e.appendMarks(marks), e.readyMark()) // An unused buffer may still have its last owner's work.
		}
	}
	return marks, true
}

// saveAndDrop copies the live pages out, and drops each extent while the later ones are still being copied. It fails
// only while every page is still there.
func (a *Allocator) saveAndDrop(live []pool.Extent, opts SleepOptions, holding *promise) error {
	z := &a.sleep
	if !opts.Discard && z.hasCopyOf(live, holding) {
		a.dropInOrder(live, nil)
		return nil
	}
	z.saved, z.copiedUnder, z.keepCopy = nil, nil, opts.KeepCopy || holding != nil && !opts.Discard
	if opts.Discard || len(live) == 0 {
		a.dropCopyUnlessKept()
		return nil
	}
	copied, done, err := a.save(live)
	if err != nil {
		z.saved = nil
		a.dropCopyUnlessKept()
		return err
	}
	defer done()
	z.copiedUnder = holding
	a.dropInOrder(live, copied)
	return nil
}

// dropInOrder drops each extent once its mark, if there are any, is reached. A waiter can have its room at once.
func (a *Allocator) dropInOrder(live []pool.Extent, copied []timeline.Mark) {
	for i, extent := range live {
		if copied != nil && AwaitAll(copied[i:i+1]) != nil || a.pages().Drop(extent) != nil {
			return // dropPages tries again.
		}
	}
}

// save queues the copies, and returns a mark after each.
func (a *Allocator) save(live []pool.Extent) (copied []timeline.Mark, done func(), err error) {
	z, size := &a.sleep, 0
	byAddress := slices.SortedFunc(slices.Values(live), func(x, y pool.Extent) int { return int(x.Addr - y.Addr) }) //nolint:gosec // The difference is signed.
	for _, extent := range byAddress {
		z.saved = append(z.saved, savedExtent{extent.Addr, size, extent.Size})
		size += extent.Size
	}
	if err := a.fitCopy(size); err != nil {
		return nil, nil, fmt.Errorf("pinned memory for the contents: %w", err)
	}
	s, done, err := a.newCopyStream()
	if err != nil {
		return nil, nil, err
	}
	// A stream takes only so many fences at once.
	fenceEvery := len(live)/48 + 1
	for i, extent := range live {
		if err := s.copyBytes(z.copyOf(extent.Addr), extent.Addr, extent.Size, DeviceToHost); err != nil {
			done()
			return nil, nil, err
		}
		if copied = append(copied, s.timeline.Now()); i%fenceEvery == 0 {
			copied[i].Fence()
		}
	}
	return copied, done, nil
}

// copyOf is where the copy has a saved address. Neighbouring pages are neighbours there too.
func (z *sleepState) copyOf(addr uintptr) uintptr {
	e := z.saved[z.savedAt(addr)]
	return z.copy + uintptr(e.offset) + addr - e.addr
}

// savedAt is the index of the last extent that starts no later than addr, or -1.
func (z *sleepState) savedAt(addr uintptr) int {
	at, exact := slices.BinarySearchFunc(z.saved, addr, func(e savedExtent, addr uintptr) int { return int(e.addr - addr) }) //nolint:gosec // The difference is signed.
	if !exact {
		at--
	}
	return at
}

// newCopyStream makes a stream for the copies of a sleep or a wake. done closes it, and waits for them if it can.
func (a *Allocator) newCopyStream() (s *Stream, done func(), err error) {
	if err := a.awaitCopies(); err != nil {
		return nil, nil, err
	}
	if s, err = a.dev.NewStream(0); err != nil {
		return nil, nil, err
	}
	return s, func() {
		a.pages().SetCopying(s.timeline.Now())
		if err := errors.Join(a.awaitCopies(), tryThrice(s.Close)); err != nil {
			a.dev.logger.Warn("could not finish with a stream", "error", err)
		}
	}, nil
}

func (a *Allocator) fitCopy(size int) error {
	z := &a.sleep
	if int(z.copySize.Load()) >= size {
		return nil
	}
	a.dropCopy()
	addr, err := a.dev.drv.Alloc(driver.Pinned, size)
	if err == nil {
		z.copy = addr
		z.copySize.Store(int64(size))
	}
	return err
}

func (a *Allocator) dropCopyUnlessKept() {
	if !a.sleep.keepCopy {
		a.dropCopy()
	}
}

// dropCopy unpins in the background, since that is slow and can wait for every running kernel.
func (a *Allocator) dropCopy() {
	z := &a.sleep
	addr, size := z.copy, int(z.copySize.Swap(0))
	if z.copy = 0; addr == 0 {
		return
	}
	copying := []timeline.Mark{a.pages().Copying()}
	z.freeing.Go(func() {
		a.releases.Do(func() error {
			if err := AwaitAll(copying); err != nil {
				return err
			}
			return a.dev.drv.Free(driver.Pinned, addr, size)
		})
	})
}
