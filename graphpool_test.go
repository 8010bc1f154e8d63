package gpumem_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
)

func (r streamPair) graphPool() *gpumem.GraphPool { return need(r.Dev.NewGraphPool())(r) }

func (r streamPair) captureIn(pool *gpumem.GraphPool, queue func()) *gpumem.Graph {
	r.Helper()
	return need(pool.Capture(r.S, func() error { queue(); return nil }))(r)
}

// warmedIn has launched the graph once, since a first launch on a GPU may wait for a stalled stream.
func (r streamPair) warmedIn(pool *gpumem.GraphPool, queue func()) *gpumem.Graph {
	r.Helper()
	g := r.captureIn(pool, queue)
	r.OK(g.Launch(r.S), r.S.Sync(r.Ctx))
	return g
}

func TestPooledGraphsNeedAsMuchAsTheLargest(t *testing.T) {
	for name, scales := range map[string][]int{"ascending": {1, 2, 3, 4, 5, 6}, "descending": {6, 5, 4, 3, 2, 1}, "mixed": {3, 1, 5, 2, 6, 4}} {
		for _, unit := range []int{20 << 10, 1 << 20} {
			t.Run(fmt.Sprint(name, "/", unit), func(t *testing.T) {
				withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
					pool, outs := r.graphPool(), r.outputs(2*len(scales))
					var graphs []*gpumem.Graph
					for i, scale := range scales {
						graphs = append(graphs, r.captureIn(pool, func() {
							long := r.filledIn(a, 2*scale*unit, byte(2*i+1))
							r.through(a, 2*scale*unit, byte(2*i+2), outs[2*i+1])
							r.copyEnd(outs[2*i], long)
							r.Free(long)
						}))
					}
					// Chunks cannot be joined, so a larger temporary needs a new one.
					if a.ChunkSize() == 0 || name == "descending" {
						r.reservesAbout(a, 24*unit)
					}
					r.inUse(a, 24*unit)
					for i, g := range graphs {
						r.OK(g.Launch([]*gpumem.Stream{r.S, r.aside}[i%2]), g.Close())
					}
					r.Sync(r.aside)
					for i, out := range outs {
						r.holdsOnly(out, byte(i+1))
					}
					r.inUse(a, 24*unit)
					r.OK(pool.Close())
					r.givesAllBack(a)
				})
			})
		}
	}
}

func TestPooledLaunchesTakeTurns(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		pool, outs := r.graphPool(), r.outputs(2)
		ours := r.warmedIn(pool, func() { r.through(a, 256, 1, outs[0]) })
		other := r.warmedIn(pool, func() { r.through(a, 256, 2, outs[1]) })
		theirs := r.captureAsLibrary(need(pool.BeginForeignCapture(r.S))(r), func() { r.through(a, 256, 2, outs[1]) })
		theirs(r.S)
		r.inUse(a, 256)
		launch := func(g *gpumem.Graph) func(*gpumem.Stream) { return func(s *gpumem.Stream) { r.OK(g.Launch(s)) } }
		for _, pair := range [][2]func(*gpumem.Stream){{launch(ours), launch(other)}, {launch(ours), theirs}, {theirs, launch(ours)}} {
			r.OK(outs[0].Fill(r.S, 0), outs[1].Fill(r.S, 0), r.S.Sync(r.Ctx))
			resume := r.Stall(r.S)
			pair[0](r.S)
			pair[1](r.aside)
			r.StillWaits(r.aside)
			resume()
			r.onAside().holdsOnly(outs[0], 1)
			r.onAside().holdsOnly(outs[1], 2)
		}
	})
}

func TestPooledLaunchDoesNotWaitForOtherWork(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		pool, outs := r.graphPool(), r.outputs(2)
		first := r.warmedIn(pool, func() { r.through(a, 256, 1, outs[0]) })
		second := r.warmedIn(pool, func() { r.through(a, 256, 2, outs[1]) })
		var in gpumem.Buffer
		r.captureIn(pool, func() { in = r.Own(a.Alloc(r.S, probe)); r.copyEnd(outs[0], in) })
		r.OK(first.Launch(r.S))
		defer r.Stall(r.S)()
		r.OK(in.Fill(r.S, 3)) // It has left the pool's memory.
		r.OK(second.Launch(r.aside), r.aside.Sync(r.Ctx))
	})
}

func TestPooledLaunchDuringACapture(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		pool, outs := r.graphPool(), r.outputs(2)
		var result gpumem.Buffer
		first := r.warmedIn(pool, func() { result = r.filledIn(a, 256, 1); r.through(a, 256, 2, outs[0]) })
		r.Ptr(result) // The next launch has to follow all the work of a stream that is capturing by then.
		second := r.captureIn(pool, func() {
			r.through(a, 256, 3, outs[1])
			r.OK(first.Launch(r.aside), r.aside.Sync(r.Ctx))
		})
		r.OK(second.Launch(r.S))
		r.holdsOnly(outs[0], 2)
		r.holdsOnly(outs[1], 3)
	})
}

func TestPooledGraphsLaunchFromManyGoroutines(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		pool := r.graphPool()
		var all sync.WaitGroup
		defer all.Wait()
		for i, out := range r.outputs(4) {
			g := r.captureIn(pool, func() { r.through(a, 256<<10, byte(i+1), out) })
			own := streamPair{Rig: r.On(r.NewStream())}
			all.Go(func() {
				for range 20 {
					own.OK(g.Launch(own.S))
					own.holdsOnly(out, byte(i+1))
				}
			})
		}
	})
}

func TestPooledLaunchWaitsForWorkOnResults(t *testing.T) {
	const size = 256
	type read = func() (copied gpumem.Buffer)
	readers := map[string]func(r streamPair, maker *gpumem.Graph, result, out gpumem.Buffer) read{
		"a copy": func(r streamPair, _ *gpumem.Graph, result, out gpumem.Buffer) read {
			return func() gpumem.Buffer { r.copyEnd(out, result); return out }
		},
		"a copy and a free": func(r streamPair, maker *gpumem.Graph, result, out gpumem.Buffer) read {
			return func() gpumem.Buffer { r.copyEnd(out, result); r.OK(result.Free(), maker.Close()); return out }
		},
		"a graph outside the pool": func(r streamPair, _ *gpumem.Graph, result, out gpumem.Buffer) read {
			g := r.warmedIn(r.graphPool(), func() { r.copyEnd(out, result) })
			return func() gpumem.Buffer { r.OK(g.Launch(r.S)); return out }
		},
		"a Resize": func(r streamPair, maker *gpumem.Graph, result, _ gpumem.Buffer) read {
			r.OK(maker.Close())
			return func() gpumem.Buffer { return r.View(r.Own(result.Resize(r.S, 2*size)), 0, size) }
		},
	}
	for name, reader := range readers {
		t.Run(name, func(t *testing.T) {
			withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
				pool, outs := r.graphPool(), r.outputs(2)
				var addr uintptr
				var result gpumem.Buffer
				spoiler := r.warmedIn(pool, func() { addr = r.through(a, size, 1, outs[0]) })
				maker := r.warmedIn(pool, func() { result = r.filledIn(a, size, 2) })
				r.equal("the result's address", r.Addr(result), addr)
				read := reader(r, maker, result, outs[1])
				resume := r.Stall(r.S)
				copied := read()
				r.OK(spoiler.Launch(r.aside))
				r.StillWaits(r.aside)
				resume()
				r.holdsOnly(copied, 2)
			})
		})
	}
}

func TestResultFeedsALaterGraphOfItsPool(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		pool, outs := r.graphPool(), r.outputs(2)
		var result gpumem.Buffer
		first := r.captureIn(pool, func() { result = r.filledIn(a, 256, 1) })
		second := r.captureIn(pool, func() {
			r.through(a, 256, 2, outs[1])
			r.copyEnd(outs[0], result)
			r.Free(result)
			r.through(a, 256, 2, outs[1])
		})
		r.OK(first.Launch(r.aside), second.Launch(r.S), second.Launch(r.S))
		r.holdsOnly(outs[0], 1)
	})
}

// The result lies under another graph's temporary. Whichever goes last, that graph's launch must be over first.
func TestPoolMemoryOutlastsQueuedLaunches(t *testing.T) {
	for _, size := range []int{256, 2 << 20} {
		for _, order := range []string{"rmsp", "pmrs", "mspr", "psmnr"} {
			t.Run(fmt.Sprint(size, "/", order), func(t *testing.T) {
				withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
					pool, out, later := r.graphPool(), r.outputs(1)[0], streamPair{Rig: r.On(r.NewStream())}
					var result gpumem.Buffer
					var next []gpumem.Buffer
					spoiler := r.warmedIn(pool, func() { r.through(a, size, 1, out) })
					maker := r.warmedIn(pool, func() { result = r.filledIn(a, size, 2) })
					resume := r.Stall(r.aside)
					r.OK(spoiler.Launch(r.aside))
					newStream := func() error { next = append(next, later.filledIn(a, size, 3)); return nil }
					steps := map[rune]func() error{'r': result.Free, 'm': maker.Close, 's': spoiler.Close, 'p': pool.Close, 'n': newStream}
					for _, step := range order + "nn" {
						r.OK(steps[step]())
					}
					next = append(next, r.filledIn(a, size, 3))
					r.Sync(r.S, later.S)
					resume()
					r.Sync(r.aside)
					for _, b := range next {
						r.holdsOnly(b, 3)
					}
					r.Free(next...)
					r.givesAllBack(a)
				})
			})
		}
	}
}

func TestPooledGraphsReplayAfterSleep(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a, pool, outs := r.pagedPool(0), r.graphPool(), r.outputs(3)
		var result gpumem.Buffer
		first := r.captureIn(pool, func() {
			r.fork()
			r.through(a, 3<<20, 1, outs[0])
			r.onAside().through(a, 256, 2, outs[1])
			r.join()
			result = r.filledIn(a, 256, 4)
		})
		for range 2 {
			r.OK(first.Launch(r.aside), a.Sleep(r.Ctx))
			r.equal("bytes reserved", a.Stats().Reserved, 0)
			r.refused(first.Launch(r.S), gpumem.ErrAsleep)
			r.OK(a.Wake(r.Ctx))
			r.holdsOnly(result, 4)
			second := r.captureIn(pool, func() { r.through(a, 5<<20, 3, outs[2]) })
			r.OK(outs[0].Fill(r.S, 0), outs[1].Fill(r.S, 0), second.Launch(r.S), first.Launch(r.S), second.Close())
			for i, out := range outs {
				r.holdsOnly(out, byte(i+1))
			}
		}
		r.OK(a.Sleep(r.Ctx), first.Close(), pool.Close(), result.Free(), a.Wake(r.Ctx))
		r.givesAllBack(a)
	})
}

func TestRecapturingInAPoolTakesNoMoreMemory(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 2 << 20
		pool := r.graphPool()
		for i := range 8 {
			var result gpumem.Buffer
			g := r.warmedIn(pool, func() { result = r.filledIn(a, size, byte(i)) })
			r.holdsOnly(result, byte(i))
			r.OK(result.Free(), g.Close())
		}
		r.reservesAbout(a, size)
	})
}

func TestGraphPoolMisuse(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		refuses := func(pool *gpumem.GraphPool, s *gpumem.Stream, cause any) {
			r.Helper()
			r.refused(errorOf(pool.Capture(s, func() error { return nil })), cause)
			r.refused(errorOf(pool.BeginForeignCapture(s)), cause)
		}
		for _, pool := range []*gpumem.GraphPool{nil, {}} {
			refuses(pool, r.S, "nil")
			r.OK(pool.Close())
		}
		r.refused(errorOf((*gpumem.Device)(nil).NewGraphPool()), "nil")
		a, pool, open, closed, out := r.Dev.Allocator(gpumem.GPU), r.graphPool(), r.graphPool(), r.NewStream(), r.outputs(1)[0]
		r.OK(closed.Close())
		refuses(pool, nil, "nil")
		refuses(pool, closed, gpumem.ErrClosed)
		refuses(pool, newPair(r.TB.(*testing.T)).S, "another device")
		refuses(pool, need(r.Dev.AdoptStream(0))(r), "default stream")
		r.refused(errorOf(pool.Capture(r.S, nil)), "nil")

		// A wait for this launch would spoil the capture below.
		pending := r.warmedIn(open, func() { r.through(a, 256, 1, out) })
		stalled := r.NewStream()
		resume := r.Stall(stalled)
		r.OK(pending.Launch(stalled))
		g := r.captureIn(pool, func() {
			refuses(pool, r.aside, gpumem.ErrBusy)
			refuses(open, r.S, gpumem.ErrCapturing)
			r.refused(pool.Close(), gpumem.ErrBusy)
			resume()
			r.through(a, 256, 2, out)
		})
		r.Sync(stalled)
		r.OK(pool.Close(), pool.Close(), g.Launch(r.S))
		refuses(pool, r.S, gpumem.ErrClosed)
		r.holdsOnly(out, 2)
	})
}

func TestDeviceClosesItsGraphPools(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		pool := r.graphPool()
		g := r.captureIn(pool, func() { r.Free(r.filledIn(r.Dev.Allocator(gpumem.GPU), 3<<20, 1)) })
		r.OK(g.Launch(r.S), r.Dev.Close())
		r.refused(errorOf(pool.Capture(r.S, func() error { return nil })), gpumem.ErrClosed)
		r.refused(errorOf(r.Dev.NewGraphPool()), gpumem.ErrClosed)
		r.OK(pool.Close(), g.Close())
	})
}
