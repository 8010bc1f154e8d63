package model

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestBudgetPassesIdleMemoryOn(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			r := newPooled(t, variant{noVirtualMemory: v.noVirtualMemory})
			s, size, budget := r.NewStream(), v.unit(), r.budget(v.unit())
			one, other := r.with(v.on(budget)), r.with(variant{}.on(budget))
			held := one.alloc(s, size)
			if oom := other.outOfMemory(s, size); oom.BudgetLimit != size || oom.BudgetReserved != size {
				t.Error(oom)
			}
			_, err := one.pool.AllocWait(r.Ctx, s, size+1)
			r.Is(err, gpumem.ErrOutOfMemory)
			waiter := r.queue(s, need(other.pool, size))
			r.Free(held)
			r.Free(waiter.succeeds()...)
			r.Free(one.alloc(s, size))
			r.OK(errors.Join(one.pool.Close(), other.pool.Close()))
			if budget.Reserved() != 0 || budget.PeakReserved() != size {
				t.Errorf("%d bytes are reserved after a peak of %d", budget.Reserved(), budget.PeakReserved())
			}
		})
	}
}

func TestAllocWaitsForTheMemoryOfAnAllocatorThatIsClosing(t *testing.T) {
	r := newPooled(t, paged)
	busy, s, patient := r.NewStream(), r.NewStream(), paged.on(r.budget(page))
	patient.MaxWait = patience
	one, other := r.with(patient), r.with(patient)
	resume := r.Stall(busy)
	r.Free(one.filled(busy, page, 1))
	closed := make(chan error, 1)
	go func() { closed <- one.pool.Close() }()
	testkit.Eventually(t, "the close begins", func() bool { return errors.Is(one.pool.SetLimit(0), gpumem.ErrClosed) })
	time.AfterFunc(20*time.Millisecond, resume)
	r.Free(other.alloc(s, page))
	r.OK(<-closed)
}

func TestBudgetSpansDevices(t *testing.T) {
	budget, err := gpumem.NewBudget(4 * page)
	if err != nil {
		t.Fatal(err)
	}
	here, there := newPooled(t, paged.on(budget)), newPooled(t, paged.on(budget))
	s, far := here.NewStream(), there.NewStream()
	held := there.filled(far, 4*page, 1)
	waiter := here.queue(s, need(here.pool, 4*page))
	there.Free(held)
	here.Free(waiter.succeeds()...)

	var cache []gpumem.Buffer
	for range 4 {
		cache = append(cache, there.alloc(far, page))
	}
	here.OK(here.pool.SetEvictor(func(gpumem.Shortfall) bool {
		oldest := cache[0]
		cache = cache[1:]
		return oldest.Free() == nil
	}))
	here.Free(here.alloc(s, 4*page))
	there.reserves(0)
}

func TestBudgetServesItsAllocatorsInTurn(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(3*page)
	one, other := r.with(paged.on(budget)), r.with(paged.on(budget))
	held := other.alloc(s, page)
	large := r.queue(s, need(one.pool, 3*page))
	small := r.queue(s, need(other.pool, kib))
	r.Free(held)
	all := large.succeeds()
	small.stillWaits()
	r.Free(all...)
	r.Free(small.succeeds()...)
}

func TestAllocatorAtItsOwnLimitBlocksNoOther(t *testing.T) {
	// A small and a large buffer take two pages, so with three the limit is in the way only through rounding.
	for _, limit := range []int{2 * page, 3 * page} {
		r := newPooled(t, paged)
		a, b, budget := r.NewStream(), r.NewStream(), r.budget(8*page)
		full, other := r.with(paged.on(budget).limited(limit)), r.with(paged.on(budget))
		held := []gpumem.Buffer{full.alloc(a, kib), full.alloc(b, page/2+kib)}
		waiter := r.queue(a, need(full.pool, 2*page))
		got, err := other.pool.AllocWait(r.Ctx, a, page)
		r.OK(err)
		waiter.stillWaits()
		r.Free(append(held, got)...)
		r.Free(waiter.succeeds()...)
	}
}

func TestSeveralNeedsTakeFromAThirdAllocator(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(4*page)
	in, out, third := r.with(paged.on(budget)), r.with(paged.on(budget)), r.with(paged.on(budget))
	held := third.alloc(s, 2*page)
	both := r.queue(s, need(in.pool, 2*page), need(out.pool, 2*page))
	r.Free(held)
	r.Free(both.succeeds()...)
	third.reserves(0)
}

// The first need's chunk would take the whole budget if it were always taken first.
func TestSeveralNeedsLeaveEachOtherRoom(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(4*page)
	greedy := variant{config: config{ChunkSize: 4 * page}}
	got, err := gpumem.AllocWaitAll(r.Ctx, s, need(r.with(greedy.on(budget)).pool, kib), need(r.with(paged.on(budget)).pool, 2*page))
	r.OK(err)
	r.Free(got...)
}

func TestBudgetChangesWhileRunning(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(2*page)
	one, other := r.with(paged.on(budget)), r.with(chunked.on(budget))
	held := one.filled(s, 2*page, 1)
	waiter := r.queue(s, need(other.pool, page))
	r.OK(budget.SetLimit(3 * page))
	got := waiter.succeeds()
	r.OK(budget.SetLimit(page))
	r.expect(s, held, 1)

	empty := r.with(paged.on(budget))
	r.OK(empty.pool.Sleep(r.Ctx))
	r.OK(empty.pool.Wake(r.Ctx))

	r.Free(held)
	testkit.Eventually(r, "the excess goes back", func() bool { return budget.Reserved() <= page })
	r.Free(got...)
}
