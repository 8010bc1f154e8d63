package gpumem_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestCountersFollowAllocFreeAndTrim(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		kind := a.Stats().Kind
		start := r.Dev.Stats().Kinds[kind]
		expect := func(when string, inUse, allocs, frees int) gpumem.AllocatorStats {
			r.Helper()
			own, all := a.Stats(), r.Dev.Stats().Kinds[kind]
			want := []any{inUse, allocs, frees, own.Reserved}
			r.equal(when, []any{own.InUse, own.Allocs, own.Frees, own.Reserved}, want)
			r.equal(when+", by kind", []any{all.InUse, all.Allocs - start.Allocs, all.Frees - start.Frees, all.Reserved}, want)
			return own
		}
		r.equal("reserved when new", expect("new", 0, 0, 0).Reserved, 0)
		b := r.Own(a.Alloc(r.S, 1000))
		live := expect("live", 1000, 1, 0)
		if ptr := r.Ptr(b); ptr == 0 || ptr%256 != 0 || b.Kind() != kind || live.Reserved < 1000 || live.Path == "" {
			r.Errorf("%v at %#x from %v by %q", b, ptr, live, live.Path)
		}
		r.Sync(r.S)
		r.OK(b.Free())
		r.refused(b.Free(), gpumem.ErrFreed)
		r.OK(errorOf(a.Trim(r.Ctx, 0)))
		trimmed := expect("trimmed", 0, 1, 1)
		r.equal("reserved and peak", []int{trimmed.Reserved, trimmed.PeakReserved}, []int{0, live.Reserved})
		r.OK(a.Close())
		expect("closed", 0, 1, 1)
	})
}

func TestPoolsKeepFreedMemoryUntilTrimmed(t *testing.T) {
	r := newPair(t)
	for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.DriverPool} {
		a := r.NewAllocator(gpumem.AllocatorConfig{Strategy: strategy})
		for first := 1; first <= 1<<25; first <<= 5 {
			kept := r.Own(a.Alloc(r.S, first))
			for second := 1; second <= 1<<25; second <<= 5 {
				b := r.Own(a.Alloc(r.S, second))
				live := a.Stats()
				r.OK(b.Free())
				if freed := a.Stats(); live.InUse != first+second || live.Reserved < live.InUse || freed.InUse != first || freed.Reserved != live.Reserved {
					t.Errorf("%d then %d: %v, and after a Free %v", first, second, live, freed)
				}
			}
			r.OK(kept.Free())
		}
		idle := a.Stats().Reserved
		r.equal("released", []int{need(a.Trim(r.Ctx, idle))(r), need(a.Trim(r.Ctx, 0))(r)}, []int{0, idle})
	}
}

func TestSegmentsShowHowChunksAreCut(t *testing.T) {
	r := newPair(t)
	a := r.NewAllocator(gpumem.AllocatorConfig{Kind: gpumem.Pinned, ChunkSize: 4 << 20})
	segments := func() (list []string) {
		for _, s := range need(a.Segments())(r) {
			list = append(list, fmt.Sprint(s.State, " ", s.Size, " at ", s.Ptr-s.Base))
		}
		return list
	}
	r.equal("new", segments(), "[]")
	x, empty, y := need(a.NewTensor(nil, dtype.Float32, 512, 4, 4))(r), r.Own(a.Alloc(nil, 0)), r.Own(a.Alloc(nil, 64))
	r.equal("cut", segments(), "[in use 32768 at 0 in use 256 at 32768 free 4161280 at 33024]")
	r.OK(x.Free(), empty.Free(), y.Free())
	r.equal("merged", segments(), "[free 4194304 at 0]")

	r.OK(r.Own(a.Alloc(nil, 4<<20+1)).Free())
	r.equal("segments and chunk size after a larger request", []int{len(segments()), a.ChunkSize()}, []int{2, 4 << 20})
	r.OK(errorOf(a.Trim(r.Ctx, 0)), a.SetChunkSize(6<<20), r.Own(a.Alloc(nil, 1)).Free())
	r.equal("with a new chunk size", segments(), "[free 6291456 at 0]")

	direct := r.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct})
	r.refused(errorOf(direct.Segments()), errors.ErrUnsupported)
	r.refused(direct.SetChunkSize(1), errors.ErrUnsupported, "not chunks")
}

func TestAnotherGoroutineRefillsAndEmptiesAPool(t *testing.T) {
	r := newPair(t)
	a, buffers := r.Dev.Allocator(gpumem.Host), make([]gpumem.Buffer, 256)
	for i := range buffers {
		buffers[i] = r.Own(a.Alloc(nil, 1<<20+i))
	}
	for i := 0; i < len(buffers); i += 2 {
		r.OK(buffers[i].Free())
	}
	r.equal("half in use", a.Stats().InUse, 128<<20+128*128)
	done := make(chan error)
	go func() {
		var errs []error
		for i := 0; i < len(buffers); i += 2 {
			b, err := a.Alloc(nil, 1<<20)
			buffers[i], errs = b, append(errs, err)
		}
		for _, b := range buffers {
			errs = append(errs, b.Free())
		}
		done <- errors.Join(errs...)
	}()
	r.OK(<-done)
	r.equal("in use and frees", []any{a.Stats().InUse, a.Stats().Frees}, "[0 384]")
}

func TestOutOfMemoryGivesTheFiguresAndThePoolWorksOn(t *testing.T) {
	r := newPair(t)
	a := r.NewAllocator(gpumem.AllocatorConfig{Name: "kv", Limit: 8 << 20})
	r.Own(a.Alloc(r.S, 6<<20))
	err := errorOf(a.Alloc(r.S, 4<<20))
	r.refused(err, gpumem.ErrOutOfMemory, `alloc 4.0 MiB from pool "kv" on `+r.Dev.Info().Name,
		"6.0 MiB is in use by 1 buffer", "2.0 MiB of the 8.0 MiB limit is free", "raise the limit")
	oom, ok := errors.AsType[*gpumem.OutOfMemoryError](err)
	if !ok {
		t.Fatalf("%v is no OutOfMemoryError", err)
	}
	r.equal("figures", []any{oom.Requested, oom.InUse, oom.Limit, oom.Pending, oom.BudgetLimit}, []any{4 << 20, 6 << 20, 8 << 20, 0, 0})
	r.equal("text", oom, `out of memory: 4.0 MiB asked of "kv", which has 6.0 MiB in use and 6.0 MiB reserved`)
	r.Own(a.Alloc(r.S, 2<<20))
	r.equal("failures", a.Stats().Failures, 1)
	r.equal("the pool's line", a.Stats(), `"kv" (gpu, pool): 8.0 MiB in use, 8.0 MiB reserved (peak 8.0 MiB), 2 allocs, 0 frees, limit 8.0 MiB`)
	r.equal("the device's line", r.Dev.Stats(),
		r.Dev.Info().Name+" in use / reserved: gpu 8.0 MiB / 8.0 MiB, host 0 B / 0 B, pinned 0 B / 0 B, managed 0 B / 0 B")
}

func TestOutOfMemoryNamesWhatIsInTheWay(t *testing.T) {
	r := newPair(t)
	budget := need(gpumem.NewBudget(6 << 20))(t)
	r.Own(r.NewAllocator(gpumem.AllocatorConfig{Budget: budget}).Alloc(r.S, 4<<20))
	a := r.NewAllocator(gpumem.AllocatorConfig{Name: "late", Budget: budget})
	err := errorOf(a.Alloc(r.S, 4<<20))
	r.refused(err, "free some or raise the budget")
	oom, ok := errors.AsType[*gpumem.OutOfMemoryError](err)
	if !ok {
		t.Fatalf("%v is no OutOfMemoryError", err)
	}
	r.equal("figures", []any{oom.Allocator, oom.Limit, oom.BudgetLimit, oom.BudgetReserved}, []any{"late", 0, 6 << 20, 4 << 20})
	if lack, ok := errors.AsType[*gpumem.UnsupportedError](err); ok {
		t.Errorf("it is also %v", lack)
	}
	r.equal("the budget's line", budget, "4.0 MiB reserved (peak 4.0 MiB), limit 6.0 MiB")

	r.refused(errorOf(a.Alloc(r.S, 8<<20)), "never fit: raise the budget to at least 8.0 MiB")
	if r.Dev.Require(gpumem.FeatureVirtualMemory) == nil { // A chunk can be smaller than a page.
		r.refused(errorOf(r.NewAllocator(gpumem.AllocatorConfig{Limit: 1 << 20}).Alloc(r.S, 100)), "never fit: raise the limit to at least 2.0 MiB")
	}
	r.refused(errorOf(r.Dev.Allocator(gpumem.GPU).AllocWait(r.Ctx, r.S, r.Dev.Info().Memory+1)), "never fit: the device has")
}

func TestStagingIsCountedApart(t *testing.T) {
	r := newPair(t)
	r.OK(r.Alloc(gpumem.GPU, 8).CopyFrom(r.S, r.Alloc(gpumem.Host, 8)))
	if stats := r.Dev.Stats(); stats.Staging == 0 || stats.Kinds[gpumem.Pinned].Reserved != 0 {
		t.Errorf("%d bytes of staging beside %v", stats.Staging, stats)
	}
}
