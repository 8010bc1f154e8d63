package model

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/invariants"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestPagesServeOtherStreamsWhereTheyLie(t *testing.T) {
	r := newPooled(t, paged.limited(8*page))
	for i := range byte(4) {
		s := r.NewStream()
		b := r.filled(s, 8*page, i)
		r.expect(s, b, i)
		r.Free(b)
	}
	if stats := r.pool.Stats(); stats.PageMoves != 0 || stats.PeakReserved != 8*page {
		t.Errorf("%d moves: %v", stats.PageMoves, stats)
	}
}

func TestScatteredHolesServeOneRequest(t *testing.T) {
	r := newPooled(t, paged.limited(8*page))
	streams := []*gpumem.Stream{r.NewStream(), r.NewStream()}
	var blocks []gpumem.Buffer
	for i := range byte(8) {
		blocks = append(blocks, r.filled(streams[i/4], page, i))
	}
	r.Free(blocks[0], blocks[2], blocks[4], blocks[6])
	oom := r.outOfMemory(streams[0], 4*page+1)
	if oom.Requested != 4*page+1 || oom.InUse != 4*page || oom.Limit != 8*page {
		t.Errorf("%+v", *oom)
	}
	whole := r.filled(streams[0], 4*page, 9)
	if live := r.checkSegments(); live != 8 {
		t.Errorf("live blocks touch %d pages", live)
	}
	_ = r.outOfMemory(streams[1], 1)
	r.expect(streams[0], whole, 9)
	for i := byte(1); i < 8; i += 2 {
		r.expect(streams[i/4], blocks[i], i)
		r.Free(blocks[i])
	}
	r.Free(whole)
	r.trimAll()
}

func TestWaitForPendingMemory(t *testing.T) {
	for _, maxWait := range []time.Duration{-1, 20 * time.Millisecond, patience} {
		var list []variant
		for _, v := range []variant{paged, chunked, pinned, direct} {
			v.name, v.MaxWait = fmt.Sprint(v.name, "/", maxWait), maxWait
			list = append(list, v.limited(2*page))
		}
		each(t, list, func(r *pooled) {
			a, b, seen := r.NewStream(), r.NewStream(), r.witness(2*page)
			old := r.filled(a, 2*page, 1)
			resume := r.Stall(a)
			r.OK(seen.CopyFrom(a, old))
			r.Free(old)
			if maxWait == patience {
				time.AfterFunc(10*time.Millisecond, resume)
			} else {
				if oom := r.outOfMemory(b, 2*page); oom.Pending < 2*page || oom.InUse != 0 {
					r.Errorf("%+v", *oom)
				}
				resume()
				r.trimAll()
			}
			r.Free(r.filled(b, 2*page, 2))
			r.expect(a, seen, 1)
		})
	}
}

func TestBusyStreamCannotKeepIdlePages(t *testing.T) {
	r := newPooled(t, paged.limited(8*page))
	busy, other := r.NewStream(), r.NewStream()
	r.Free(r.filled(busy, 8*page, 1))
	var stop atomic.Bool
	var group errgroup.Group
	started := make(chan struct{})
	group.Go(func() error {
		// Each round restamps the free space, and the stream is always at least one round behind.
		previous := make(chan struct{})
		defer func() { close(previous) }()
		for round := 0; !stop.Load(); round++ {
			gate := make(chan struct{})
			b, err := r.pool.Alloc(busy, page)
			err = errors.Join(err, b.Fill(busy, 2), busy.Run(func([][]byte) error { <-gate; return nil }), b.Free())
			close(previous)
			if previous = gate; round == 0 {
				close(started)
			}
			if err != nil {
				return err
			}
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	<-started
	b, err := r.pool.Alloc(other, 7*page)
	stop.Store(true)
	r.OK(errors.Join(err, group.Wait()))
	r.Free(b)
}

// The workers' shares add up to the limit, so none may ever be refused.
func TestWorkersThatFitAreNeverRefused(t *testing.T) {
	const workers, rounds = 4, 200
	list := []variant{paged, chunked, pinned, direct, driverPool}
	for i := range list {
		list[i].Limit, list[i].MaxWait = workers*page, patience
	}
	list[len(list)-1].Limit = 32 * mib // the driver's step
	each(t, list, func(r *pooled) {
		streams := []*gpumem.Stream{r.NewStream(), r.NewStream(), r.NewStream(), r.NewStream(), r.NewStream(), r.NewStream()}
		var group errgroup.Group
		for worker := range byte(workers) {
			group.Go(func() error {
				for range rounds {
					home, user := streams[rand.N(len(streams))], streams[rand.N(len(streams))] //nolint:gosec // Any will do.
					b, err := r.pool.Alloc(home, page)
					if err != nil {
						return err
					}
					head, err := b.Slice(0, 4*kib)
					if err = errors.Join(err, head.Fill(user, worker), holds(r.Ctx, user, head, worker), head.Fill(user, 9), b.Free()); err != nil {
						return err
					}
				}
				return nil
			})
		}
		r.OK(group.Wait())
		if stats := r.pool.Stats(); stats.PeakReserved > stats.Limit {
			r.Errorf("past the limit: %v", stats)
		}
		r.trimAll()
	})
}

func TestFullDevice(t *testing.T) {
	const capacity = 32 * page
	for _, v := range []variant{paged, chunked, noVirtual, resourced, driverPool, direct} {
		t.Run(v.name, func(t *testing.T) {
			r := openPooled(t, v, "host", testdev.Options{HostCapacity: capacity})
			a, b := r.NewStream(), r.NewStream()
			_ = r.outOfMemory(a, 2*capacity)
			all := r.alloc(a, capacity)
			r.OK(r.View(all, 0, kib).Fill(a, 1))
			if oom := r.outOfMemory(b, page); oom.InUse != capacity || oom.Limit != 0 || oom.DeviceFree > 0 {
				t.Errorf("%+v", *oom)
			}
			r.Free(all)
			half, rest := r.alloc(b, capacity/2), r.alloc(a, capacity/2)
			r.Free(half, rest)
			r.Free(r.alloc(b, capacity))
			r.trimAll()
		})
	}
}

func TestRequestBeyondTheDeviceTakesNothing(t *testing.T) {
	each(t, []variant{paged, chunked, driverPool, direct}, func(r *pooled) {
		s := r.NewStream()
		_ = r.outOfMemory(s, 2*r.Dev.Info().Memory)
		if stats := r.pool.Stats(); stats.PeakReserved != 0 || stats.Failures != 1 {
			r.Errorf("%d failures: %v", stats.Failures, stats)
		}
		r.Free(r.filled(s, mib, 1))
		r.trimAll()
	})
}

func TestReserveServesSeveralStreams(t *testing.T) {
	list := []variant{paged, noVirtual, resourced, pinned}
	for i := range list {
		list[i].Reserve, list[i].Limit = 8*page, 8*page
	}
	each(t, list, func(r *pooled) {
		r.drv.FailWhen(func(method string) error {
			if method == "Alloc" || method == "CreatePage" {
				return errors.New("the reserve was not used")
			}
			return nil
		})
		var blocks []gpumem.Buffer
		for range 4 {
			blocks = append(blocks, r.alloc(r.NewStream(), 2*page))
		}
		r.Free(blocks...)
		// One stream after another takes most of it.
		for range 3 {
			r.Free(r.alloc(r.NewStream(), 6*page))
		}
		r.trimAll()
	})
}

func TestSegmentsAddUp(t *testing.T) {
	each(t, pools, func(r *pooled) {
		a, b := r.NewStream(), r.NewStream()
		live, pending, idle := r.alloc(a, 1000), r.alloc(a, 64*kib), r.alloc(b, 512*kib)
		resume := r.Stall(b)
		_, err := pending.Ptr(b)
		r.OK(err)
		r.Free(pending, idle)
		segments, err := r.pool.Segments()
		resume()
		r.OK(err)
		sums := map[gpumem.SegmentState]int{}
		for _, s := range segments {
			sums[s.State] += s.Size
		}
		if sums[gpumem.SegmentInUse] != kib || sums[gpumem.SegmentPending] != 64*kib || sums[gpumem.SegmentFree] != r.pool.Stats().Reserved-65*kib {
			r.Errorf("%v of %v", sums, r.pool.Stats())
		}
		r.Free(live)
	})
}

func TestPinningWastesLittle(t *testing.T) {
	each(t, []variant{pinned, {name: "direct", config: config{Kind: gpumem.Pinned, Strategy: gpumem.Direct}}}, func(r *pooled) {
		for size := 4*kib + 1; size < 65*mib; size = 4*size - 3 {
			b := r.alloc(nil, size)
			if stats := r.pool.Stats(); stats.InUse != size || stats.Reserved < size || stats.Reserved > size+2*mib {
				r.Errorf("for %d bytes: %v", size, stats)
			}
			r.Free(b)
			r.trimAll()
		}
	})
}

func TestWarmPathMakesNoDriverCallAndNoGarbage(t *testing.T) {
	each(t, streamPools, func(r *pooled) {
		s := r.NewStream()
		round := func() {
			var blocks [4]gpumem.Buffer
			for i, size := range [...]int{100, 3 * mib, 300 * kib, 5 * mib} {
				var err error
				blocks[i], err = r.pool.Alloc(s, size)
				r.OK(err)
				_, err = blocks[i].Ptr(s)
				r.OK(err)
			}
			for _, i := range [...]int{1, 0, 3, 2} {
				r.OK(blocks[i].Free())
			}
		}
		round()
		round()
		calls := r.drv.Calls()
		if garbage := testing.AllocsPerRun(100, round); garbage != 0 && !invariants.Enabled || r.drv.Calls() != calls {
			r.Errorf("%v Go allocations a round, and %d driver calls", garbage, r.drv.Calls()-calls)
		}
	})
}

func TestManyLiveStreams(t *testing.T) {
	r := newPooled(t, paged.limited(8*page))
	count := scaled(2000)
	if !r.OnHost() {
		count = 300
	}
	for i := range count {
		s := r.NewStream()
		b := r.alloc(s, [...]int{kib, page}[i%2])
		r.OK(r.View(b, 0, kib).Fill(s, 1))
		r.Free(b)
	}
	r.trimAll()
}

func TestShortLivedStreamsCauseNoGrowth(t *testing.T) {
	each(t, []variant{paged, chunked}, func(r *pooled) {
		round := func() {
			s := r.NewStream()
			r.Free(r.filled(s, kib, 1), r.alloc(s, page))
			r.OK(s.Close())
			r.OK((*core.Stream)(s).Timeline().Now().Await(r.Ctx))
		}
		round()
		before, held := r.pool.Stats(), len(r.drv.Outstanding())
		for range 2000 {
			round()
		}
		if after := r.pool.Stats(); after.PeakReserved != before.PeakReserved || len(r.drv.Outstanding()) > held {
			r.Errorf("from %v and %d driver objects to %v and %d", before, held, after, len(r.drv.Outstanding()))
		}
	})
}

func TestShortageOfAddressesIsSurvived(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	r.drv.FailWhen(func(method string) error {
		if method == "Reserve" {
			return driver.ErrOutOfMemory
		}
		return nil
	})
	_ = r.outOfMemory(s, page)
	r.drv.FailWhen(nil)
	r.Free(r.filled(s, page, 1))
}
