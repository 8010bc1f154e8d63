package gpumem_test

import (
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// probe is how many bytes of a temporary's end the tests copy out.
const probe = 64

// withGraphMemory runs a test on each sort of pool that reuses temporaries.
func withGraphMemory(t *testing.T, limit int, test func(r streamPair, a *gpumem.Allocator)) {
	withGraphs(t, func(r streamPair) {
		r.run("paged", func(r streamPair) { test(r, r.pagedPool(limit)) })
		r.run("chunked", func(r streamPair) {
			test(r, r.NewAllocator(gpumem.AllocatorConfig{ChunkSize: 2 << 20, Limit: limit}))
		})
	})
}

func (r streamPair) filledIn(a *gpumem.Allocator, size int, value byte) gpumem.Buffer {
	r.Helper()
	b := r.Own(a.Alloc(r.S, size))
	r.OK(b.Fill(r.S, value))
	return b
}

func (r streamPair) copyEnd(out, b gpumem.Buffer) {
	r.Helper()
	r.OK(out.CopyFrom(r.S, r.View(b, b.Len()-out.Len(), out.Len())))
}

// through sets out to value by way of a temporary, and returns the address that this had.
func (r streamPair) through(a *gpumem.Allocator, size int, value byte, out gpumem.Buffer) uintptr {
	r.Helper()
	b := r.filledIn(a, size, value)
	defer r.Free(b)
	r.copyEnd(out, b)
	return r.Addr(b)
}

// outputs has been used once, since a first fill or copy on a GPU may wait for a stalled stream.
func (r streamPair) outputs(count int) []gpumem.Buffer {
	outs := make([]gpumem.Buffer, count)
	for i := range outs {
		outs[i] = r.Alloc(gpumem.GPU, probe)
		r.OK(outs[i].Fill(r.S, 0), outs[i].CopyFrom(r.S, r.zeroed(gpumem.GPU, probe)))
	}
	r.Sync(r.S)
	return outs
}

func (r streamPair) reservesAbout(a *gpumem.Allocator, live int) {
	r.Helper()
	if got, most := a.Stats().PeakReserved, max(live+live/10, 2<<20); got > most {
		r.Errorf("%d bytes were reserved for %d live ones, want at most %d", got, live, most)
	}
}

func (r streamPair) givesAllBack(a *gpumem.Allocator) {
	r.Helper()
	r.Sync(r.S, r.aside)
	r.OK(errorOf(a.Trim(r.Ctx, 0)))
	stats := a.Stats()
	r.equal("bytes in use, bytes reserved and buffers", []int64{int64(stats.InUse), int64(stats.Reserved), stats.Allocs - stats.Frees}, []int{0, 0, 0})
}

// captureAsLibrary captures as another library does, and returns what launches the graph.
func (r streamPair) captureAsLibrary(keeper *gpumem.ForeignGraph, queue func()) (launch func(*gpumem.Stream)) {
	r.Helper()
	runtime.LockOSThread() // A capture ends on the thread that began it.
	defer runtime.UnlockOSThread()
	theirs := need(r.throughDriver(r.S, queue))(r)
	r.Cleanup(func() { r.OK(r.driver().DestroyGraph(theirs)) })
	r.OK(keeper.End())
	return func(s *gpumem.Stream) {
		r.Helper()
		r.OK(keeper.Use(s))
		r.OK(r.driver().LaunchGraph(theirs, driver.Stream(s.Handle())))
	}
}

func TestGraphReusesItsTemporaries(t *testing.T) {
	for _, size := range []int{1000, 256 << 10, 2 << 20} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
				outs := r.outputs(64)
				g := r.capture(func() {
					for i, out := range outs {
						r.through(a, size, byte(i+1), out)
					}
				})
				r.inUse(a, size)
				r.reservesAbout(a, size)
				r.OK(errorOf(a.Trim(r.Ctx, 0)))
				bystander := r.filledIn(a, size, 99)
				r.OK(g.Launch(r.S))
				for i, out := range outs {
					r.holdsOnly(out, byte(i+1))
				}
				r.holdsOnly(bystander, 99)
				r.OK(g.Close(), bystander.Free())
				r.givesAllBack(a)
			})
		})
	}
}

func TestGrowingTemporariesShareTheirPages(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a, outs := r.pagedPool(0), r.outputs(8)
		g := r.capture(func() {
			for i, out := range outs {
				r.through(a, (i+3)<<20, byte(i+1), out)
			}
		})
		r.reservesAbout(a, 10<<20)
		r.OK(g.Launch(r.S))
		for i, out := range outs {
			r.holdsOnly(out, byte(i+1))
		}
	})
}

func TestForeignGraphReusesItsTemporaries(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 2 << 20
		outs, keeper := r.outputs(8), need(r.S.BeginForeignCapture())(r)
		launch := r.captureAsLibrary(keeper, func() {
			for i, out := range outs {
				b := r.Own(a.Alloc(r.S, size))
				r.OK(r.driver().Fill(driver.Stream(r.S.Handle()), r.Ptr(b), uint32(i+1), 1, size))
				r.copyEnd(out, b)
				r.Free(b)
			}
		})
		r.reservesAbout(a, size)
		resume := r.Stall(r.aside)
		launch(r.aside)
		r.OK(keeper.Close())
		next := r.filledIn(a, size, 99)
		r.Sync(r.S)
		resume()
		r.Sync(r.aside)
		for i, out := range outs {
			r.holdsOnly(out, byte(i+1))
		}
		r.holdsOnly(next, 99)
		r.Free(next)
		r.givesAllBack(a)
	})
}

func TestWhatACaptureDoesNotReuse(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		const size = 4 << 10
		paged := r.pagedPool(0)
		early := r.filledIn(paged, size, 1)
		from := func(config gpumem.AllocatorConfig) func() gpumem.Buffer {
			a := r.NewAllocator(config)
			return func() gpumem.Buffer { return r.Own(a.Alloc(r.S, size)) }
		}
		for name, alloc := range map[string]func() gpumem.Buffer{
			"direct":   from(gpumem.AllocatorConfig{Strategy: gpumem.Direct}),
			"pinned":   from(gpumem.AllocatorConfig{Kind: gpumem.Pinned}),
			"managed":  from(gpumem.AllocatorConfig{Kind: gpumem.Managed}),
			"growable": func() gpumem.Buffer { return r.Own(paged.Alloc(r.S, size, gpumem.WithMaxSize(4<<20))) },
		} {
			r.capture(func() {
				first := alloc()
				addr := r.Addr(first)
				r.OK(first.Fill(r.S, 2), first.Free())
				if r.Addr(alloc()) == addr {
					r.Errorf("%s memory was reused", name)
				}
			})
		}
		outs := r.outputs(2)
		g := r.capture(func() {
			r.copyEnd(outs[0], early)
			r.Free(early)
			r.through(paged, size, 3, outs[1])
		})
		r.OK(g.Launch(r.S), g.Launch(r.S))
		r.holdsOnly(outs[0], 1)
	})
}

func TestHeldBufferThatItsGraphNeverUsedStaysPut(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		var b gpumem.Buffer
		r.capture(func() { b = r.Own(a.Alloc(r.S, 256)) })
		defer need(b.Hold())(r)()
		held := r.Addr(b)
		r.equal("the address", r.Ptr(b), held)
	})
}

func TestInputAllocatedInsideACaptureLasts(t *testing.T) {
	for _, firstUse := range []string{"a read", "an upload during the capture", "an upload after it"} {
		t.Run(firstUse, func(t *testing.T) {
			withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
				const size = 4 << 10
				var in gpumem.Buffer
				var want []byte
				scratch, out := r.outputs(1)[0], r.Alloc(gpumem.GPU, size)
				g := r.capture(func() {
					r.through(a, size, 1, scratch)
					in = r.Own(a.Alloc(r.S, size))
					if firstUse == "an upload during the capture" {
						want = r.onAside().scribble(in)
						r.Sync(r.aside)
					}
					if firstUse != "an upload after it" {
						r.OK(out.CopyFrom(r.S, in))
					}
				})
				if want == nil {
					want = r.scribble(in)
				}
				r.OK(g.Launch(r.S), g.Launch(r.S))
				r.Holds(in, want)
				if firstUse != "an upload after it" {
					r.Holds(out, want)
				}
				r.inUse(a, 2*size)
				r.OK(in.Free(), g.Close())
				r.givesAllBack(a)
			})
		})
	}
}

func TestGraphKeepsItsResults(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 4 << 10
		var kept, freed gpumem.Buffer
		out := r.outputs(1)[0]
		g := r.capture(func() {
			r.through(a, 2*size, 1, out)
			kept, freed = r.filledIn(a, size, 2), r.filledIn(a, size, 3)
			r.refused(errorOf(kept.Resize(r.aside, 2*size)), gpumem.ErrBusy, "graph")
		})
		r.refused(errorOf(kept.Resize(r.S, 2*size)), gpumem.ErrBusy, "graph")
		r.Free(freed)
		bystander := r.filledIn(a, size, 4)
		r.OK(g.Launch(r.S), g.Close())
		r.inUse(a, 2*size)
		r.holdsOnly(bystander, 4)
		r.holdsOnly(out, 1)

		// A new stream takes over what is left of the graph's memory.
		later := streamPair{Rig: r.On(r.NewStream())}
		r.Sync(r.S)
		later.through(a, 2*size, 5, out)
		later.Sync(later.S)
		kept = r.Own(kept.Resize(r.S, 3<<20))
		r.holdsOnly(r.View(kept, 0, size), 2)
		r.Free(kept, bystander)
		r.givesAllBack(a)
	})
}

func TestSharedTemporaryIsReusedAfterItsLastOwner(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		outs := r.outputs(2)
		g := r.capture(func() {
			b := r.filledIn(a, 256, 1)
			addr, second := r.Addr(b), need(b.Retain())(r)
			r.Free(b)
			r.through(a, 256, 2, outs[1])
			r.copyEnd(outs[0], second)
			r.Free(second)
			r.equal("the address after the last Free", r.through(a, 256, 2, outs[1]), addr)
		})
		r.OK(g.Launch(r.S))
		r.holdsOnly(outs[0], 1)
	})
}

func TestTemporariesOutlastQueuedLaunches(t *testing.T) {
	for _, size := range []int{256, 2 << 20} {
		withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
			out := r.outputs(1)[0]
			g := r.capture(func() { r.through(a, size, 1, out) })
			r.OK(g.Launch(r.S))
			r.Sync(r.S)
			resume := r.Stall(r.aside)
			r.OK(g.Launch(r.aside), g.Close())
			later := streamPair{Rig: r.On(r.NewStream())}
			next := []gpumem.Buffer{r.filledIn(a, size, 2), later.filledIn(a, size, 2)}
			r.Sync(r.S, later.S)
			resume()
			r.Sync(r.aside)
			for _, b := range next {
				r.holdsOnly(b, 2)
			}
			r.Free(next...)
			r.givesAllBack(a)
		})
	}
}

func TestTemporaryDoesNotTakeMemoryWithWorkQueued(t *testing.T) {
	for _, size := range []int{256, 2 << 20} {
		withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
			outs, old := r.outputs(2), r.filledIn(a, size, 1)
			r.OK(r.capture(func() { r.OK(outs[1].Fill(r.S, 0)) }).Launch(r.S))
			r.Sync(r.S)
			resume := r.Stall(r.S)
			r.copyEnd(outs[0], old)
			r.Free(old)
			r.OK(r.capture(func() { r.through(a, size, 2, outs[1]) }).Launch(r.aside))
			r.settle()
			resume()
			r.Sync(r.aside)
			r.holdsOnly(outs[0], 1)
			r.holdsOnly(outs[1], 2)
		})
	}
}

func TestTemporariesAtALimit(t *testing.T) {
	const limit = 4 << 20
	withGraphMemory(t, limit, func(r streamPair, a *gpumem.Allocator) {
		outs := r.outputs(4)
		r.through(a, limit, 9, outs[0]) // The capture has to take this memory over.
		g := r.capture(func() {
			for i, out := range outs {
				r.through(a, limit, byte(i+1), out)
				r.refused(errorOf(a.Alloc(r.S, limit+1)), gpumem.ErrOutOfMemory)
			}
		})
		r.refused(errorOf(a.Alloc(r.S, 1)), gpumem.ErrOutOfMemory)
		r.OK(g.Launch(r.aside), g.Close())
		r.holdsOnly(r.filledIn(a, limit, 7), 7)
		r.Sync(r.aside)
		for i, out := range outs {
			r.holdsOnly(out, byte(i+1))
		}
	})
}

func TestFailedCaptureGivesItsTemporariesBack(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		out, mistake := r.outputs(1)[0], errors.New("a mistake")
		for _, end := range []func() error{func() error { return mistake }, func() error { panic(mistake) }} {
			var left gpumem.Buffer
			func() {
				defer func() { _ = recover() }()
				r.refused(errorOf(r.S.Capture(func() error {
					r.fork()
					r.onAside().through(a, 3<<20, 1, out)
					left = r.filledIn(a, 256, 2)
					return end()
				})), mistake)
			}()
			r.inUse(a, 256)
			r.Holds(left, r.scribble(left))
			r.Free(left)
			r.givesAllBack(a)
		}
	})
}

func TestCaptureCannotEndWhileItsMemorySleeps(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	withGraphs(t, func(r streamPair) {
		a := r.NewAllocator(gpumem.AllocatorConfig{})
		b := r.Own(a.Alloc(r.S, 256))
		_, err := r.S.Capture(func() error {
			r.OK(b.Fill(r.S, 1))
			return a.Sleep(r.Ctx)
		})
		r.refused(err, gpumem.ErrAsleep)
		r.OK(a.Wake(r.Ctx))
		r.OK(r.capture(func() { r.OK(b.Fill(r.S, 2)) }).Launch(r.S))
		r.holdsOnly(b, 2)
	})
}

func TestClosingAnAllocatorDuringACapture(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		out, pool := r.outputs(1)[0], r.graphPool()
		_, err := pool.Capture(r.S, func() error {
			parked := r.filledIn(a, 256, 1)
			r.filledIn(a, 3<<20, 2)
			r.fork()
			r.onAside().copyEnd(out, parked)
			r.Free(parked)
			r.refused(a.Close(), gpumem.ErrLeak, "1 buffer")
			r.refused(errorOf(a.Alloc(r.S, 256)), gpumem.ErrClosed)
			r.join()
			return nil
		})
		r.refused(err, gpumem.ErrClosed, "capture it again")
		r.equal("bytes reserved", a.Stats().Reserved, 0)
		r.OK(r.captureIn(pool, func() { r.through(r.Dev.Allocator(gpumem.GPU), 256, 3, out) }).Launch(r.S))
		r.holdsOnly(out, 3)
		r.OK(pool.Close())
	})
}
