package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// A member of a shared budget gives its memory up between turns by Rest, and gets it back by Resume. It calls one at a time.

// devicePoll is how often a wake tries again while the device lacks memory that the budget has.
const devicePoll = 10 * time.Millisecond

var errStalled = errors.New("the keeper has no more for now")

func (a *Allocator) canSleep() bool {
	_, paged := a.strategy.(pager)
	return paged && a.refuseIfHeld() == nil
}

// Rest puts to sleep all the allocators that can. Those with nothing to copy go first.
func (b *Budget) Rest(ctx context.Context) error {
	var quick, slow []*Allocator
	for _, a := range b.allocators() {
		switch {
		case a.asleep.Load() || !a.canSleep():
		case a.Unchanged():
			quick = append(quick, a)
		default:
			slow = append(slow, a)
		}
	}
	if len(quick)+len(slow) == 0 {
		return nil
	}
	b.completeFrees()
	dev := b.sharing.Load().dev
	defer dev.fences.DelayCaptures()()
	if err := dev.awaitEngines(); err != nil {
		return err
	}
	var errs []error
	for _, a := range append(quick, slow...) {
		if err := a.Sleep(ctx, SleepOptions{KeepCopy: true}); err != nil && !errors.Is(err, ErrClosed) {
			errs = append(errs, fmt.Errorf("%v: %w", a, err))
		}
		a.sleep.resting.Store(a.asleep.Load())
	}
	return errors.Join(errs...)
}

// awaitEngines waits for the whole device if an engine uses it, since that may have streams of which we have never heard.
func (d *Device) awaitEngines() error {
	if d.engineBudget == nil && !d.fences.HasEngines() {
		return nil
	}
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	return d.fences.Drain()
}

// Resting reports whether any allocator is waiting for Resume.
func (b *Budget) Resting() bool { return len(b.resting()) > 0 }

func (b *Budget) resting() []*Allocator {
	return slices.DeleteFunc(slices.Clone(b.allocators()), func(a *Allocator) bool { return !a.sleep.resting.Load() || !a.asleep.Load() })
}

// resumer is one call of Resume.
type resumer struct {
	*Budget
	want    Want
	least   int
	missing int // the bytes that are still to be mapped
	changed chan struct{}
	// A try to sleep wakes the waiters, this one too. So one that has failed is not repeated until more has been mapped.
	restFailed bool
}

// Resume wakes what Rest has put to sleep, and returns once that is done and at least least bytes are granted. It maps and
// copies each extent as soon as its part of the grant has come.
func (b *Budget) Resume(ctx context.Context, want Want, least int) error {
	r := resumer{Budget: b, want: want, least: least, changed: make(chan struct{}, 1)}
	defer b.sharing.Load().dev.freed.Watch(r.changed)()
	r.shedForSleepers(ctx)
	for {
		err := r.wakeAll(ctx)
		if errors.Is(err, errStalled) {
			// Two members that each waited with half of their memory would wait for ever.
			r.restFailed = r.restFailed || b.Rest(ctx) != nil // What stays awake is for the keeper to judge.
			if err = r.awaitChange(ctx); err == nil {
				continue
			}
		}
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return fmt.Errorf("%w; the turn waited for %s; %s", err, bytesize.Format(r.total()), b.Holders())
		}
		return err
	}
}

func (r *resumer) total() int { return max(r.meter.Used()+r.missing, r.least) }

// shedForSleepers gives up the idle memory of the allocators that are awake. A keeper asks only other members for theirs.
func (r *resumer) shedForSleepers(ctx context.Context) {
	if r.meter.Used() == 0 {
		return
	}
	missing := liveSizeOf(r.resting())
	if missing <= max(r.meter.Room(), 0) {
		return
	}
	if r.meter.Used()+missing <= r.meter.Limit() { // The keeper may have room, so pending memory is not worth a long wait.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, ownWorkPatience)
		defer cancel()
	}
	r.Shed(ctx, max(r.meter.Used()+r.meter.Room()-missing, 0))
}

func liveSizeOf(sleepers []*Allocator) (size int) {
	for _, a := range sleepers {
		if a.gate.enter() {
			size += a.liveSize()
			a.exit()
		}
	}
	return size
}

func (r *resumer) wakeAll(ctx context.Context) error {
	r.completeFrees()
	sleepers := r.resting()
	r.missing = liveSizeOf(sleepers)
	if err := r.awaitRoom(ctx, 0); err != nil {
		return err
	}
	for _, a := range sleepers {
		err := a.withSleepLock(ctx, func(ctx context.Context) error {
			return a.wakeIfAsleep(func(mapped func(pool.Extent) error) error { return r.refill(ctx, a, mapped) })
		})
		if err != nil && !a.gate.isShut() {
			return err
		}
	}
	r.missing = 0
	return r.awaitRoom(ctx, r.least-r.meter.Used())
}

func (r *resumer) refill(ctx context.Context, a *Allocator, mapped func(pool.Extent) error) error {
	for _, extent := range a.pages().Live() {
		if err := r.refillExtent(ctx, a, extent); err != nil {
			return err
		}
		r.missing, r.restFailed = max(r.missing-extent.Size, 0), false
		if err := mapped(extent); err != nil {
			return err
		}
	}
	return nil
}

func (r *resumer) refillExtent(ctx context.Context, a *Allocator, extent pool.Extent) error {
	for {
		if err := r.awaitRoom(ctx, extent.Size); err != nil {
			return err
		}
		err := a.pages().RefillExtent(extent)
		short, ok := errors.AsType[*pool.Shortage](err)
		switch {
		case !ok:
			return err
		case short.Refusal == nil && a.meter.Room() < extent.Size:
			return fmt.Errorf("wake %v: %w", a, a.outOfMemory(a.liveSize(), short))
		}
		select {
		case <-time.After(devicePoll):
		case <-ctx.Done():
			return fmt.Errorf("%w while the device lacked memory that the budget has", ctx.Err())
		}
	}
}

// awaitRoom returns when the keeper has the rest in sight, and size bytes of it can be reserved.
func (r *resumer) awaitRoom(ctx context.Context, size int) error {
	for {
		r.missing = max(r.missing, size)
		total := r.total()
		if limit := r.meter.Limit(); total > limit {
			return fmt.Errorf("%w: the turn needs %s, and the member can have at most %s; %s",
				driver.ErrOutOfMemory, bytesize.Format(total), bytesize.Format(limit), r.Holders())
		}
		switch answer := r.want.Ask(total); {
		case answer == Met, answer == Coming && r.meter.Room() >= size:
			return nil
		case answer == Stalled:
			return errStalled
		case answer >= Deadlocked:
			return answer.explain(fmt.Errorf("%w: the turn needs %s; %s", driver.ErrOutOfMemory, bytesize.Format(total), r.Holders()))
		}
		if err := r.awaitChange(ctx); err != nil {
			return err
		}
	}
}

func (r *resumer) awaitChange(ctx context.Context) error {
	latch := r.sharing.Load().dev.latch
	select {
	case <-r.changed:
		return nil
	case <-latch.Done():
		return latch.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}
