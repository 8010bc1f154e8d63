package model

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// eachLimited runs test on every variant, with a limit of so many of its units.
func eachLimited(t *testing.T, units int, test func(r *pooled, unit int)) {
	t.Helper()
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) { test(newPooled(t, v.limited(units*v.unit())), v.unit()) })
	}
}

func TestFirstComeFirstServed(t *testing.T) {
	eachLimited(t, 1, func(r *pooled, unit int) {
		streams := []*gpumem.Stream{r.NewStream(), r.NewStream()}
		held := r.alloc(streams[0], unit)
		var line []*call
		for i := range 4 {
			line = append(line, r.queue(streams[i%2], need(r.pool, unit)))
		}
		for i, next := range line {
			r.Free(held)
			held = next.succeeds()[0]
			r.OK(r.View(held, 0, kib).Fill(streams[i%2], 1))
			for _, later := range line[i+1:] {
				later.stillWaits()
			}
		}
		r.Free(held)
		if stats := r.pool.Stats(); stats.Waits != 4 || stats.Failures != 0 || stats.PeakReserved > unit {
			r.Errorf("%+v", stats)
		}
	})
}

func TestSmallRequestsDoNotPassALargeOne(t *testing.T) {
	eachLimited(t, 2, func(r *pooled, unit int) {
		s := r.NewStream()
		held := r.alloc(s, unit)
		r.Free(r.alloc(s, kib)) // so that the small one would find its memory at hand
		large := r.queue(s, need(r.pool, 2*unit))
		small := r.queue(s, need(r.pool, kib))
		r.Free(held)
		all := large.succeeds()
		small.stillWaits()
		r.Free(all...)
		r.Free(small.succeeds()...)
	})
}

func TestWhatCanNeverFitFailsAtOnce(t *testing.T) {
	eachLimited(t, 2, func(r *pooled, unit int) {
		s := r.NewStream()
		held := r.alloc(s, 2*unit)
		ahead := r.queue(s, need(r.pool, unit))
		_, err := r.pool.AllocWait(r.Ctx, s, 2*unit+1)
		r.Is(err, gpumem.ErrOutOfMemory)
		_, err = gpumem.AllocWaitAll(r.Ctx, s, need(r.pool, unit), need(r.pool, unit+1))
		r.Is(err, gpumem.ErrOutOfMemory)
		r.Free(held)
		r.Free(ahead.succeeds()...)
	})
}

func TestMoreThanThereIsFails(t *testing.T) {
	r := newPooled(t, paged)
	_, err := r.pool.AllocWait(r.Ctx, r.NewStream(), r.Dev.Info().Memory+1)
	r.Is(err, gpumem.ErrOutOfMemory)
	if total := hostmem.Total(); total > 0 {
		_, err = r.Dev.Allocator(gpumem.Pinned).AllocWait(r.Ctx, nil, 2*(total+r.Dev.Info().Memory))
		r.Is(err, gpumem.ErrOutOfMemory)
	}
}

// Each buffer that grows in place has pages of its own, so these need three.
func TestWhatRoundingKeepsFromFittingFails(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(8*page)
	tight, other := r.with(paged.on(budget).limited(2*page)), r.with(paged.on(budget))
	busy := other.alloc(s, kib)
	growable := gpumem.Need{Allocator: tight.pool, Size: kib, Options: []gpumem.AllocOption{gpumem.WithMaxSize(page)}}
	_, err := gpumem.AllocWaitAll(r.Ctx, s, growable, growable, growable)
	r.Is(err, gpumem.ErrOutOfMemory)
	r.Free(busy)
	tight.trimAll()
}

func TestCancelledWaiterTakesNothing(t *testing.T) {
	eachLimited(t, 2, func(r *pooled, unit int) {
		s := r.NewStream()
		held := r.alloc(s, unit)
		first := r.queue(s, need(r.pool, unit), need(r.pool, unit))
		second, third := r.queue(s, need(r.pool, unit)), r.queue(s, need(r.pool, unit))
		second.cancel()
		second.fails(context.Canceled)
		third.stillWaits()
		first.cancel()
		first.fails(context.Canceled)
		r.Free(held, third.succeeds()[0])
		r.trimAll()
	})
}

func TestWaiterOutlastsPendingMemory(t *testing.T) {
	v := paged.limited(page)
	v.MaxWait = -1
	r := newPooled(t, v)
	a, b := r.NewStream(), r.NewStream()
	resume := r.Stall(a)
	r.Free(r.filled(a, page, 1))
	waiter := r.queue(b, need(r.pool, page))
	waiter.staysWaiting()
	resume()
	r.Free(waiter.succeeds()...)
}

func TestCloseEndsWaits(t *testing.T) {
	for _, what := range []string{"allocator", "stream", "device"} {
		t.Run(what, func(t *testing.T) {
			r := newPooled(t, paged)
			s, budget := r.NewStream(), r.budget(page)
			waiting, hog := r.with(paged.on(budget)), r.with(paged.on(budget))
			held := hog.alloc(s, page)
			head, behind := r.queue(s, need(waiting.pool, page)), r.queue(s, need(r.pool, kib), need(waiting.pool, kib))
			switch what {
			case "allocator":
				r.OK(waiting.pool.Close())
			case "stream":
				r.OK(s.Close())
			default:
				r.Is(r.Dev.Close(), gpumem.ErrLeak)
			}
			head.fails(gpumem.ErrClosed)
			behind.fails(gpumem.ErrClosed)
			_ = held.Free() // It went with the device, if that closed.
		})
	}
}

func TestBadWaits(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	for want, needs := range map[string][]gpumem.Need{
		"buffer 1: the allocator is nil": {need(r.pool, 1), need(nil, 1)},
		"buffer 1: the size -1":          {need(r.pool, 1), need(r.pool, -1)},
		"above the maximum size":         {{Allocator: r.pool, Size: 2, Options: []gpumem.AllocOption{gpumem.WithMaxSize(1)}}},
		"another device":                 {need(r.pool, 1), need(newPooled(t, paged).pool, 1)},
	} {
		if _, err := gpumem.AllocWaitAll(r.Ctx, s, needs...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := gpumem.NewBudget(-1); err == nil || r.pool.SetLimit(-1) == nil || (*gpumem.Budget)(nil).SetLimit(1) == nil {
		t.Error("a bad limit was accepted")
	}
	r.trimAll()
}

func TestWaitingForSeveralHoldsNone(t *testing.T) {
	r := newPooled(t, paged.limited(page))
	s, outputs := r.NewStream(), r.with(pinned.limited(page))
	held := outputs.alloc(s, page)
	r.Free(r.filled(s, page, 9))
	zeroed := gpumem.Need{Allocator: r.pool, Size: page, Options: []gpumem.AllocOption{gpumem.WithZeros()}}
	both := r.queue(s, zeroed, need(outputs.pool, kib))
	r.Free(r.alloc(s, page), held)
	got := both.succeeds()
	if got[0].Len() != page || got[1].Kind() != gpumem.Pinned {
		t.Errorf("got %v", got)
	}
	r.expect(s, got[0], 0)
	r.Free(got...)
}

// The handlers ask for the same allocators in every order, and any two of them are more than there is room for.
func TestCrowdNeverDeadlocks(t *testing.T) {
	r := newPooled(t, paged)
	budget := r.budget(4 * page)
	from := []*gpumem.Allocator{
		r.with(paged.on(budget)).pool, r.with(chunked.on(budget).limited(2 * page)).pool,
		r.with(direct.on(budget)).pool, r.with(pinned.limited(page)).pool,
	}
	var group errgroup.Group
	for i := range 12 {
		s := r.NewStream()
		group.Go(func() error {
			for round := range scaled(8) {
				x := i + round
				got, err := gpumem.AllocWaitAll(r.Ctx, s, need(from[x%4], page), need(from[(x+1+i%3)%4], page), need(from[0], page/2+1))
				if err != nil {
					return err
				}
				for _, b := range got {
					head, _ := b.Slice(0, 4*kib)
					err = errors.Join(err, head.Fill(s, byte(i)), holds(r.Ctx, s, head, byte(i)), b.Free())
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	r.OK(group.Wait())
	if peak := budget.PeakReserved(); peak > budget.Limit() {
		t.Errorf("the peak was %d", peak)
	}
}

func TestLimitsChangeWhileRunning(t *testing.T) {
	eachLimited(t, 1, func(r *pooled, unit int) {
		s := r.NewStream()
		first := r.alloc(s, unit)
		waiter := r.queue(s, need(r.pool, unit))
		r.OK(r.pool.SetLimit(2 * unit))
		second := waiter.succeeds()[0]
		r.OK(r.View(second, 0, kib).Fill(s, 2))

		tooLarge := r.queue(s, need(r.pool, 2*unit))
		r.OK(r.pool.SetLimit(unit))
		tooLarge.fails(gpumem.ErrOutOfMemory)
		r.reserves(2 * unit)
		r.Free(first)
		testkit.Eventually(r, "the excess goes back", func() bool { return r.pool.Stats().Reserved <= unit })
		r.expect(s, r.View(second, 0, kib), 2)
		_ = r.outOfMemory(s, unit)
		r.Free(second)
	})
}

func TestFullDeviceReclaimsBeforeItEvicts(t *testing.T) {
	const capacity = 32 * page
	for _, v := range []variant{paged, chunked, resourced, driverPool, direct} {
		t.Run(v.name, func(t *testing.T) {
			r := openPooled(t, v, "host", testdev.Options{HostCapacity: capacity})
			s, idler, cache := r.NewStream(), r.with(v), r.with(paged)
			cached := cache.alloc(s, capacity/2)
			idler.Free(idler.alloc(s, capacity/2))
			var asked []gpumem.Shortfall
			r.OK(r.pool.SetEvictor(func(short gpumem.Shortfall) bool {
				asked = append(asked, short)
				return cached.Free() == nil
			}))
			first := r.alloc(s, capacity/2)
			if idler.reserves(0); len(asked) > 0 {
				t.Fatalf("idle memory was enough, but the evictor was asked for %+v", asked)
			}
			second := r.alloc(s, capacity/2)
			if len(asked) != 1 || asked[0].Requested != capacity/2 || asked[0].Lack <= 0 {
				t.Fatalf("the evictor was asked for %+v", asked)
			}
			_ = r.outOfMemory(s, capacity/2)
			waiter := r.queue(s, need(idler.pool, capacity/2))
			r.Free(first)
			r.Free(second, waiter.succeeds()[0])
		})
	}
}

func TestEvictorThatFreesNothingIsNotBelieved(t *testing.T) {
	r := newPooled(t, paged.limited(page))
	s := r.NewStream()
	held := r.alloc(s, page)
	var calls atomic.Int32
	r.OK(r.pool.SetEvictor(func(gpumem.Shortfall) bool { return calls.Add(1) > 0 }))
	_ = r.outOfMemory(s, page)
	ctx, cancel := context.WithTimeout(r.Ctx, 20*time.Millisecond)
	defer cancel()
	_, err := r.pool.AllocWait(ctx, s, page)
	r.Is(err, context.DeadlineExceeded)
	r.OK(r.pool.SetEvictor(nil))
	before := calls.Load()
	if _ = r.outOfMemory(s, page); before == 0 || calls.Load() != before {
		t.Errorf("it was called %d times, and %d once removed", before, calls.Load()-before)
	}
	r.Free(held)
}
