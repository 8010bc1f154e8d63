package gpumem_test

import (
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
)

func (r streamPair) order(first, second *gpumem.Stream) {
	r.Helper()
	e := need(r.Dev.NewEvent())(r)
	r.OK(first.Record(e), second.Wait(e), e.Close())
}

func (r streamPair) fork() { r.Helper(); r.order(r.S, r.aside) }

func (r streamPair) join() { r.Helper(); r.order(r.aside, r.S) }

// dawdle queues enough work that a branch which wrongly does not wait for this one gets ahead.
func (r streamPair) dawdle(b gpumem.Buffer) {
	r.Helper()
	for range 8 {
		r.OK(b.Fill(r.S, 0))
	}
}

func TestCaptureForksAndJoins(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 4 << 10
		side, in, out := r.onAside(), r.Alloc(gpumem.GPU, size), r.zeroed(gpumem.GPU, size)
		outs := r.outputs(2)
		g := r.capture(func() {
			first := r.Own(a.Alloc(r.S, size))
			r.OK(first.CopyFrom(r.S, in))
			r.fork()
			r.refused(side.S.Sync(r.Ctx), gpumem.ErrCapturing)
			r.refused(side.S.Close(), gpumem.ErrCapturing)
			second := r.Own(a.Alloc(side.S, size))
			r.OK(second.CopyFrom(side.S, first))
			if r.through(a, size, 1, outs[0]) == side.through(a, size, 2, outs[1]) {
				r.Error("branches that run at the same time share a temporary")
			}
			r.join()
			r.OK(out.CopyFrom(r.S, second), first.Free(), second.Free())
		})
		side.holdsOnly(out, 0)
		for _, s := range []*gpumem.Stream{r.S, r.aside} {
			want := r.scribble(in)
			r.Sync(r.S)
			r.OK(g.Launch(s), s.Sync(r.Ctx))
			r.Holds(out, want)
			r.holdsOnly(outs[0], 1)
			r.holdsOnly(outs[1], 2)
		}
		r.OK(g.Close())
		r.givesAllBack(a)
	})
}

func TestTemporaryOfAForkIsReusedOnlyAfterTheJoin(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 2 << 20
		outs, ballast := r.outputs(3), r.Alloc(gpumem.GPU, size)
		g := r.capture(func() {
			b := r.filledIn(a, size, 1)
			addr := r.Addr(b)
			r.fork()
			r.onAside().dawdle(ballast)
			r.onAside().copyEnd(outs[0], b)
			r.Free(b)
			early := r.filledIn(a, size, 2)
			if r.Addr(early) == addr {
				r.Error("a temporary was reused while another branch could read it")
			}
			r.join()
			r.equal("the address after the join", r.through(a, size, 3, outs[2]), addr)
			r.copyEnd(outs[1], early)
			r.Free(early)
		})
		r.OK(g.Launch(r.S))
		for i, out := range outs {
			r.holdsOnly(out, byte(i+1))
		}
	})
}

func TestAddressGivenToAForkCountsUntilTheFree(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		r.capture(func() {
			b := r.filledIn(a, 256, 1)
			r.fork()
			addr := r.onAside().Ptr(b)
			r.join()
			r.Free(b)
			if r.Addr(r.filledIn(a, 256, 2)) == addr {
				r.Error("a temporary was reused while another branch had its address")
			}
			r.join()
			r.equal("the address after a second join", r.Addr(r.filledIn(a, 256, 3)), addr)
		})
	})
}

func TestForkWaitsForTheLastUserOfATemporary(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const size = 2 << 20
		outs, ballast := r.outputs(2), r.Alloc(gpumem.GPU, size)
		g := r.capture(func() {
			old := r.filledIn(a, size, 1)
			addr := r.Addr(old)
			r.fork()
			r.dawdle(ballast)
			r.copyEnd(outs[0], old)
			r.Free(old)
			b := r.Own(a.Alloc(r.S, size))
			r.OK(b.Fill(r.aside, 2))
			r.equal("the reused address", r.Addr(b), addr)
			r.onAside().copyEnd(outs[1], b)
			r.Free(b)
			r.join()
		})
		for range 4 {
			r.OK(g.Launch(r.S))
			r.holdsOnly(outs[0], 1)
			r.holdsOnly(outs[1], 2)
		}
	})
}

func TestForeignCaptureForks(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		outs, keeper := r.outputs(2), need(r.S.BeginForeignCapture())(r)
		launch := r.captureAsLibrary(keeper, func() {
			r.fork()
			r.through(a, 256, 1, outs[0])
			r.onAside().through(a, 256, 2, outs[1])
			r.join()
		})
		launch(r.aside)
		r.Sync(r.aside)
		r.holdsOnly(outs[0], 1)
		r.holdsOnly(outs[1], 2)
		r.OK(keeper.Close())
		r.givesAllBack(a)
	})
}

func TestUnjoinedForkIsRefused(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		out := r.outputs(1)[0]
		r.refused(errorOf(r.S.Capture(func() error {
			r.fork()
			r.onAside().through(a, 256, 1, out)
			return nil
		})), "join")
		r.onAside().holdsOnly(out, 0)
		r.onAside().through(a, 256, 2, out)
		r.onAside().holdsOnly(out, 2)
		r.givesAllBack(a)
	})
}

func TestEventsStayOnTheirSideOfACapture(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		outside, inside := need(r.Dev.NewEvent(gpumem.WithTiming()))(r), need(r.Dev.NewEvent(gpumem.WithTiming()))(r)
		outs, third := r.outputs(2), r.NewStream()
		legacy, stranger := need(r.Dev.AdoptStream(0))(r), newPair(r.TB.(*testing.T)).S
		questions := func() []error {
			return []error{errorOf(inside.Done()), inside.Sync(r.Ctx), errorOf(inside.Since(outside)), errorOf(outside.Since(inside))}
		}
		r.OK(r.aside.Record(outside), outside.Sync(r.Ctx))
		g := r.capture(func() {
			r.OK(outs[0].Fill(r.S, 1), r.S.Record(inside))
			r.refused(r.S.Wait(outside), gpumem.ErrCapturing, "not recorded inside")
			for _, err := range questions() {
				r.refused(err, gpumem.ErrCapturing)
			}
			r.refused(legacy.Wait(inside), "default stream")
			r.refused(stranger.Wait(inside), "another device")
			need(third.Capture(func() error {
				r.refused(third.Wait(inside), gpumem.ErrCapturing, "another capture")
				return nil
			}))(r)
			r.OK(r.aside.Wait(inside), outs[1].CopyFrom(r.aside, outs[0]))
			r.refused(r.aside.Wait(outside), gpumem.ErrCapturing)
			r.join()
		})
		for _, err := range append(questions(), r.aside.Wait(inside)) {
			r.refused(err, "Record it again")
		}
		r.OK(g.Launch(r.S), r.S.Record(inside), r.aside.Wait(inside), inside.Sync(r.Ctx))
		r.onAside().holdsOnly(outs[1], 1)
	})
}

func TestBranchesAreCapturedOnSeveralGoroutines(t *testing.T) {
	withGraphMemory(t, 0, func(r streamPair, a *gpumem.Allocator) {
		const workers, steps = 3, 8
		outs, streams := r.outputs(workers*steps), []*gpumem.Stream{r.S, r.aside, r.NewStream()}
		g := r.capture(func() {
			var all sync.WaitGroup
			for _, s := range streams[1:] {
				r.order(r.S, s)
			}
			for worker, s := range streams {
				all.Go(func() {
					for i := worker; i < len(outs); i += workers {
						b := r.Own(a.Alloc(streams[i/workers%2], probe+i%2<<20))
						r.OK(b.Fill(s, byte(i+1)), outs[i].CopyFrom(s, r.View(b, 0, probe)), b.Free())
					}
				})
			}
			all.Wait()
			for _, s := range streams[1:] {
				r.order(s, r.S)
			}
		})
		r.OK(g.Launch(r.S), g.Close())
		for i, out := range outs {
			r.holdsOnly(out, byte(i+1))
		}
		r.givesAllBack(a)
	})
}
