package model

import (
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// Unlike the sweeps, this does not repeat the failed step, so Close meets whatever the failure left.
func TestCloseStraightAfterGrowthFails(t *testing.T) {
	for name, grow := range map[string]func(*pooled, *gpumem.Stream, gpumem.Buffer) (gpumem.Buffer, error){
		"pool": func(r *pooled, s *gpumem.Stream, _ gpumem.Buffer) (gpumem.Buffer, error) {
			return r.pool.Alloc(s, 4*page)
		},
		"buffer": func(_ *pooled, s *gpumem.Stream, b gpumem.Buffer) (gpumem.Buffer, error) { return b.Resize(s, 4*page) },
	} {
		for _, method := range []string{"CreatePage", "Map", "Grant"} {
			t.Run(name+"/"+method, func(t *testing.T) {
				for nth, fired := int64(1), true; fired; nth++ {
					r := newPooled(t, paged)
					s := r.NewStream()
					old := r.growable(s, page, 1)
					var calls atomic.Int64
					r.drv.FailWhen(func(called string) error {
						if called == method && calls.Add(1) == nth {
							return faulty.ErrInjected
						}
						return nil
					})
					grown, err := grow(r, s, old)
					fired = r.drv.Fired()
					r.drv.FailWhen(nil)
					if fired {
						r.Is(err, faulty.ErrInjected)
					} else if r.OK(err); nth == 1 {
						t.Fatalf("growing never calls %s", method)
					}
					r.expect(s, r.View(old, 0, page), 1)
					r.Free(old)
					r.OK(unless(grown.Free(), gpumem.ErrFreed))
					r.OK(r.pool.Close())
					r.OK(r.Dev.Close())
				}
			})
		}
	}
}

func TestWakeSucceedsAfterRunningOutOfMemory(t *testing.T) {
	r := openPooled(t, paged, "host", testdev.Options{HostCapacity: 4 * page})
	s, rival := r.NewStream(), r.with(paged)
	first, dropped := r.filled(s, page, 1), r.filled(s, page, 2)
	kept := []gpumem.Buffer{first, r.filled(s, 2*page, 3)}
	addrs := []uintptr{r.Addr(kept[0]), r.Addr(kept[1])}
	r.sleep()
	r.sleep()
	r.Free(dropped)
	held := rival.alloc(s, 2*page)
	for range 2 {
		r.Is(r.pool.Wake(r.Ctx), gpumem.ErrOutOfMemory)
		r.reserves(0)
	}
	r.Free(held)
	rival.trimAll()
	r.wake()
	for i, b := range kept {
		if r.expect(s, b, byte(1+2*i)); r.Addr(b) != addrs[i] {
			t.Errorf("buffer %d has moved", i)
		}
	}
	r.Free(kept...)
	r.trimAll()
}

// No handle of the source is left while its copy is queued, so a finalizer, if there were one, would run.
func TestCollectorLeavesTheSourceOfABlockedCopy(t *testing.T) {
	each(t, []variant{paged, pinned, {name: "direct-pinned", config: config{Strategy: gpumem.Direct, Kind: gpumem.Pinned}}}, func(r *pooled) {
		s, seen := r.NewStream(), r.witness(64*kib)
		resume := func() func() {
			src := r.filled(s, seen.Len(), 1)
			r.Sync(s)
			resume := r.Stall(s)
			r.OK(seen.CopyFrom(s, src))
			return resume
		}()
		before := r.pool.Stats()
		for range 5 {
			runtime.GC()
		}
		if after := r.pool.Stats(); after.InUse != seen.Len() || after.Reserved != before.Reserved {
			r.Errorf("collecting went from %v to %v", before, after)
		}
		resume()
		r.expect(s, seen, 1)
		r.Is(r.pool.Close(), gpumem.ErrLeak)
	})
}
