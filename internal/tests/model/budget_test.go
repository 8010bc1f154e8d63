package model

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestBudgetPassesIdleMemoryOn(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			r := newRig(t, variant{noVirtualMemory: v.noVirtualMemory})
			s, size, budget := r.stream(), v.unit(), r.budget(v.unit())
			one, other := r.with(v.on(budget)), r.with(variant{}.on(budget))
			held := one.alloc(s, size)
			if oom := other.outOfMemory(s, size); oom.BudgetLimit != size || oom.BudgetReserved != size {
				t.Error(oom)
			}
			_, err := one.pool.AllocWait(r.ctx, s, size+1)
			r.is(err, gpumem.ErrOutOfMemory)
			waiter := r.queue(s, need(other.pool, size))
			r.free(held)
			r.free(waiter.succeeds()...)
			r.free(one.alloc(s, size))
			r.ok(errors.Join(one.pool.Close(), other.pool.Close()))
			if budget.Reserved() != 0 || budget.PeakReserved() != size {
				t.Errorf("%d bytes are reserved after a peak of %d", budget.Reserved(), budget.PeakReserved())
			}
		})
	}
}

func TestBudgetSpansDevices(t *testing.T) {
	budget, err := gpumem.NewBudget(4 * page)
	if err != nil {
		t.Fatal(err)
	}
	here, there := newRig(t, paged.on(budget)), newRig(t, paged.on(budget))
	s, far := here.stream(), there.stream()
	held := there.filled(far, 4*page, 1)
	waiter := here.queue(s, need(here.pool, 4*page))
	there.free(held)
	here.free(waiter.succeeds()...)

	var cache []gpumem.Buffer
	for range 4 {
		cache = append(cache, there.alloc(far, page))
	}
	here.ok(here.pool.SetEvictor(func(gpumem.Shortfall) bool {
		oldest := cache[0]
		cache = cache[1:]
		return oldest.Free() == nil
	}))
	here.free(here.alloc(s, 4*page))
	there.reserves(0)
}

func TestBudgetServesItsAllocatorsInTurn(t *testing.T) {
	r := newRig(t, paged)
	s, budget := r.stream(), r.budget(3*page)
	one, other := r.with(paged.on(budget)), r.with(paged.on(budget))
	held := other.alloc(s, page)
	large := r.queue(s, need(one.pool, 3*page))
	small := r.queue(s, need(other.pool, kib))
	r.free(held)
	all := large.succeeds()
	small.stillWaits()
	r.free(all...)
	r.free(small.succeeds()...)
}

func TestAllocatorAtItsOwnLimitBlocksNoOther(t *testing.T) {
	// Two small buffers on two streams take two pages, so with three the limit is in the way only through rounding.
	for _, limit := range []int{2 * page, 3 * page} {
		r := newRig(t, paged)
		a, b, budget := r.stream(), r.stream(), r.budget(8*page)
		full, other := r.with(paged.on(budget).limited(limit)), r.with(paged.on(budget))
		held := []gpumem.Buffer{full.alloc(a, kib), full.alloc(b, kib)}
		waiter := r.queue(a, need(full.pool, 2*page))
		got, err := other.pool.AllocWait(r.ctx, a, page)
		r.ok(err)
		waiter.stillWaits()
		r.free(append(held, got)...)
		r.free(waiter.succeeds()...)
	}
}

func TestSeveralNeedsTakeFromAThirdAllocator(t *testing.T) {
	r := newRig(t, paged)
	s, budget := r.stream(), r.budget(4*page)
	in, out, third := r.with(paged.on(budget)), r.with(paged.on(budget)), r.with(paged.on(budget))
	held := third.alloc(s, 2*page)
	both := r.queue(s, need(in.pool, 2*page), need(out.pool, 2*page))
	r.free(held)
	r.free(both.succeeds()...)
	third.reserves(0)
}

// The first need's chunk would take the whole budget if it were always taken first.
func TestSeveralNeedsLeaveEachOtherRoom(t *testing.T) {
	r := newRig(t, paged)
	s, budget := r.stream(), r.budget(4*page)
	greedy := variant{config: config{ChunkSize: 4 * page}}
	got, err := gpumem.AllocWaitAll(r.ctx, s, need(r.with(greedy.on(budget)).pool, kib), need(r.with(paged.on(budget)).pool, 2*page))
	r.ok(err)
	r.free(got...)
}

func TestBudgetChangesWhileRunning(t *testing.T) {
	r := newRig(t, paged)
	s, budget := r.stream(), r.budget(2*page)
	one, other := r.with(paged.on(budget)), r.with(chunked.on(budget))
	held := one.filled(s, 2*page, 1)
	waiter := r.queue(s, need(other.pool, page))
	r.ok(budget.SetLimit(3 * page))
	got := waiter.succeeds()
	r.ok(budget.SetLimit(page))
	r.expect(s, held, 1)

	empty := r.with(paged.on(budget))
	r.ok(empty.pool.Sleep(r.ctx))
	r.ok(empty.pool.Wake(r.ctx))

	r.free(held)
	testkit.Eventually(r, "the excess goes back", func() bool { return budget.Reserved() <= page })
	r.free(got...)
}
