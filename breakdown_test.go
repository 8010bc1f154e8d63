package gpumem_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// breakdown checks that the parts add up, in the allocator's figures and in the device's.
func (r streamPair) breakdown(a *gpumem.Allocator) gpumem.Breakdown {
	r.Helper()
	stats := a.Stats()
	for _, u := range []gpumem.Usage{stats.Usage, r.Dev.Stats().Kinds[stats.Kind]} {
		if b := u.Breakdown; b.InUse+b.Pending+b.Graphs+b.Retired+b.Rounding+b.Free != u.Reserved {
			r.Errorf("%+v does not add up to %d", b, u.Reserved)
		}
	}
	return stats.Breakdown
}

func (r streamPair) failure(a *gpumem.Allocator, size int, words ...string) *gpumem.OutOfMemoryError {
	r.Helper()
	err := errorOf(a.Alloc(r.S, size))
	r.Fails(err, gpumem.ErrOutOfMemory, words...)
	oom, _ := errors.AsType[*gpumem.OutOfMemoryError](err)
	r.equal("the last failure", *a.Stats().LastFailure, *oom)
	return oom
}

func TestBreakdownFollowsABuffer(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 1000))
		got := r.breakdown(a)
		if a.Stats().Strategy == gpumem.Direct {
			r.equal("in use and free", []int{got.InUse, got.Free}, []int{1000, 0})
		} else {
			r.equal("in use and rounding", []int{got.InUse, got.Rounding}, []int{1000, 24})
		}
		b = r.Own(b.Resize(r.S, 5000))
		r.Sync(r.S)
		testkit.Eventually(r, "the old place is back", func() bool { return r.breakdown(a).Pending == 0 })
		got = r.breakdown(a)

		r.Ptr(b)
		resume := r.Stall(r.aside)
		r.On(r.aside).Ptr(b)
		r.Free(b)
		freed := r.breakdown(a)
		r.equal("in use, rounding and pending", []int{freed.InUse, freed.Rounding, freed.Pending}, []int{0, 0, 5000 + got.Rounding})
		resume()
		r.Sync(r.S, r.aside)
		testkit.Eventually(r, "all is free", func() bool { return r.breakdown(a) == gpumem.Breakdown{Free: a.Stats().Reserved} })
	})
}

func TestBreakdownOfAGrowingBufferAndOfSleep(t *testing.T) {
	const page = 2 << 20
	r := newPair(t)
	a := r.pagedPool(2 * page)
	b := r.Own(a.Alloc(r.S, 100, gpumem.WithMaxSize(8*page)))
	r.equal("new", r.breakdown(a), gpumem.Breakdown{InUse: 100, Rounding: page - 100})
	b = r.Own(b.Resize(r.S, page+1))
	oom := r.failure(a, 256, "2.0 MiB is lost to rounding", "0 B of the 4.0 MiB limit is free")
	r.equal("grown", oom.Breakdown, gpumem.Breakdown{InUse: page + 1, Rounding: page - 1})
	resume := r.Stall(r.S)
	r.Ptr(b)
	r.Own(b.Resize(r.S, page))
	r.equal("shrunk", r.breakdown(a), gpumem.Breakdown{InUse: page, Pending: page})
	resume()
	r.Sync(r.S)
	r.equal("shrunk, after its work", r.breakdown(a), gpumem.Breakdown{InUse: page, Free: page})
	for _, segment := range need(a.Segments())(t) {
		if segment.State == gpumem.SegmentPending {
			t.Errorf("the map has %+v, though nothing is pending", segment)
		}
	}
	r.OK(a.Sleep(r.Ctx))
	r.equal("asleep", r.breakdown(a), gpumem.Breakdown{})
}

func TestBreakdownOfGraphs(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a := r.pagedPool(8 << 20)
		input := r.Own(a.Alloc(r.S, 2<<20))
		g := r.capture(func() {
			temporary := r.Own(a.Alloc(r.S, 4<<20))
			r.OK(input.Fill(r.S, 1), temporary.Fill(r.S, 2), temporary.Free())
		})
		r.equal("with a temporary", r.breakdown(a), gpumem.Breakdown{InUse: 2 << 20, Graphs: 4 << 20})
		r.Free(input)
		oom := r.failure(a, 4<<20, "0 B is in use by 0 buffers, 6.0 MiB is kept by graphs, and 2.0 MiB of the 8.0 MiB limit is free", "close a graph")
		r.equal("with a freed input", oom.Breakdown, gpumem.Breakdown{Graphs: 6 << 20})
		r.equal("the statistics", r.breakdown(a), oom.Breakdown)
		r.OK(g.Close())
		r.Sync(r.S)
		r.equal("closed", r.breakdown(a), gpumem.Breakdown{Free: 6 << 20})
	})
}

func TestFailureNamesItsBound(t *testing.T) {
	r := newPair(t)
	for _, c := range []struct {
		limit, budget int
		bound         gpumem.Bound
		advice        string
	}{
		{6 << 20, 0, gpumem.BoundLimit, "free some or raise the limit"},
		{6 << 20, 64 << 20, gpumem.BoundLimit, "free some or raise the limit"},
		{64 << 20, 6 << 20, gpumem.BoundBudget, "free some or raise the budget"},
		{6 << 20, 6 << 20, gpumem.BoundLimit, "raise the limit and the budget"},
	} {
		for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.Direct} {
			a := r.NewAllocator(gpumem.AllocatorConfig{Strategy: strategy, Limit: c.limit, Budget: need(gpumem.NewBudget(c.budget))(t)})
			r.Own(a.Alloc(r.S, 4<<20))
			r.equal("the bound", r.failure(a, 4<<20, c.advice).Bound, c.bound)
			r.equal("the budget", []int{a.Stats().BudgetLimit, a.Stats().BudgetReserved}, []int{c.budget, 4 << 20})
		}
	}
	r.equal("the bound", r.failure(r.Dev.Allocator(gpumem.GPU), r.Dev.Info().Memory+1).Bound, gpumem.BoundSource)
}

func TestEvictorIsAskedForNoMoreThanTheRequest(t *testing.T) {
	const size, limit = 32 << 10, 4 << 20
	r := newPair(t)
	for _, config := range []gpumem.AllocatorConfig{{}, {ChunkSize: 2 << 20}, {Kind: gpumem.Pinned}, {Strategy: gpumem.Direct}, {Strategy: gpumem.DriverPool}} {
		if config.Limit = limit; config.Strategy == gpumem.DriverPool {
			config.Limit = 32 << 20 // what the driver reserves at once
		}
		a := r.NewAllocator(config)
		var blocks []gpumem.Buffer
		for b, err := a.Alloc(r.S, size); err == nil; b, err = a.Alloc(r.S, size) {
			blocks = append(blocks, r.Own(b, nil))
		}
		spilled := 0
		r.OK(a.SetEvictor(func(short gpumem.Shortfall) bool {
			for freed := 0; freed < short.Lack && spilled < len(blocks); freed, spilled = freed+size, spilled+1 {
				r.Free(blocks[spilled])
			}
			return true
		}))
		r.Own(a.Alloc(r.S, size))
		r.equal("blocks spilled by "+a.Stats().Path, spilled, 1)
	}
}

func TestEvictorIsAskedForWholePagesWhereNoBlockWillDo(t *testing.T) {
	r := newPair(t)
	a, lack := r.pagedPool(2<<20), 0
	r.Own(a.Alloc(r.S, 256))
	r.OK(a.SetEvictor(func(short gpumem.Shortfall) bool { lack = short.Lack; return false }))
	r.refused(errorOf(a.Alloc(r.S, 256, gpumem.WithMaxSize(4<<20))), gpumem.ErrOutOfMemory, "not in enough whole pages")
	r.equal("the lack", lack, 2<<20)
}
