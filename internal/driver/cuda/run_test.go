package cuda

import (
	"errors"
	"math"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (f fixture) awaitRetirement() {
	testkit.Eventually(f.t, "no lane is left", func() bool { return locked(&f.runs.mu, func() int { return len(f.runs.queues) }) == 0 })
}

func TestRunCountersWrap(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		s, gpu, seen := f.stream(), f.alloc(driver.GPU, 1), f.alloc(driver.Pinned, 1)
		for _, edge := range []uint32{math.MaxInt32, math.MaxUint32} {
			f.awaitRetirement()
			next := f.runs.idle[len(f.runs.idle)-1]
			next.reached.Store(edge - 3)
			next.released.Store(edge - 3)
			next.passed.Store(edge - 3)
			var got []byte
			for i := range uint32(8) {
				f.ok(errors.Join(f.Fill(s, gpu, i, 1, 1), f.Copy(s, seen, gpu, 1)))
				f.ok(f.Run(s, func() { got = append(got, driver.Bytes(seen, 1)[0]) }))
			}
			f.sync(s)
			if !slices.Equal(got, []byte{0, 1, 2, 3, 4, 5, 6, 7}) || next.passed.Load() != edge+5 {
				t.Errorf("near %#x the functions saw %v, and the counter is %#x", edge, got, next.passed.Load())
			}
		}
	})
}

func TestConcurrentRunsOnOneStreamTakeTurns(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		const callers, each = 8, 100
		s, total := f.stream(), 0
		var ran [callers]int
		var group sync.WaitGroup
		for caller := range callers {
			group.Go(func() {
				for i := range each {
					err := f.Run(s, func() {
						if ran[caller] != i {
							t.Errorf("function %d of a caller ran after %d others", i, ran[caller])
						}
						ran[caller]++
						total++
					})
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
		group.Wait()
		f.sync(s)
		if total != callers*each {
			t.Errorf("%d functions ran, want %d", total, callers*each)
		}
	})
}

func TestReusedHandleIsAnotherStream(t *testing.T) {
	f, _ := openStandIn(t, standin.Config{})
	old, err := f.NewStream(0)
	f.ok(err)
	release, oldRan, newRan := f.stall(old), make(chan struct{}), false
	f.ok(errors.Join(f.Run(old, func() { close(oldRan) }), f.DestroyStream(old)))
	s := f.stream()
	if s != old {
		t.Fatal("the stand-in did not reuse the handle")
	}
	f.ok(f.Run(s, func() { newRan = true }))
	f.sync(s)
	if !newRan {
		t.Error("the new stream's function did not run")
	}
	release()
	<-oldRan
}

func TestFailedRunLeavesTheStreamWorking(t *testing.T) {
	f, lib := openStandIn(t, standin.Config{})
	s := f.stream()
	for _, stalled := range []bool{false, true} {
		release, ran := func() {}, false
		if stalled {
			release = f.stall(s)
		}
		lib.Fail("cuStreamBatchMemOp", 1, int(cu.ERROR_UNKNOWN))
		wantMessage(t, f.Run(s, func() { t.Error("a refused function ran") }), "cuStreamBatchMemOp")
		f.ok(errors.Join(f.Run(s, runtime.Goexit), f.Run(s, func() { ran = true })))
		release()
		f.sync(s)
		if !ran {
			t.Error("a later function did not run")
		}
		f.awaitRetirement()
	}
}

func TestRunAddsASlabWhenSignalsRunOut(t *testing.T) {
	f, _ := openStandIn(t, standin.Config{})
	f.runs.idle = f.runs.idle[:1]
	f.stall(f.stream())
	s, ran := f.stream(), false
	f.ok(f.Run(s, func() { ran = true }))
	f.sync(s)
	if !ran || len(f.runs.slabs) != 2 {
		t.Errorf("ran is %t with %d slabs, want true with 2", ran, len(f.runs.slabs))
	}
}

func TestFaultWakesEveryWaiter(t *testing.T) {
	const waiters = 1000
	f, lib := openStandIn(t, standin.Config{})
	s := f.stream()
	release := f.stall(s)
	f.ok(f.Run(s, func() { t.Error("a function ran after the fault") }))
	e, errs := f.record(s), make(chan error, waiters)
	for range waiters {
		go func() { errs <- f.Await(t.Context(), e) }()
	}
	testkit.Eventually(t, "all share one watch", func() bool {
		w := locked(&f.events.mu, func() *watch[driver.Event] { return f.events.watches[e] })
		return w != nil && locked(&w.mu, func() int { return w.parked }) == waiters
	})
	lib.Fault(int(cu.ERROR_ILLEGAL_ADDRESS))
	for range waiters {
		if err := <-errs; !errors.Is(err, driver.ErrDeviceLost) || cu.ResultOf(err) != cu.ERROR_ILLEGAL_ADDRESS {
			t.Fatalf("a waiter got %v", err)
		}
	}
	release()
	testkit.Eventually(t, "the poller ends", func() bool { return !locked(&f.events.mu, func() bool { return f.events.polling }) })
}

func TestCloseNoticesAFault(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	d, err := Open(0, Config{Library: lib.Path})
	f := fixture{d, t}
	f.ok(err)
	release := f.stall(0)
	f.ok(f.Run(0, func() { t.Error("a function ran after the fault") }))
	lib.Fault(int(cu.ERROR_LAUNCH_FAILED))
	release()
	f.ok(d.Close())
	if !errors.Is(d.latch.Err(), driver.ErrDeviceLost) {
		t.Error("the fault was not latched")
	}
}

func TestCopyAndWaitAreLean(t *testing.T) {
	f, lib := openStandIn(t, standin.Config{})
	s, gpu, pinned := f.stream(), f.alloc(driver.GPU, 64), f.alloc(driver.Pinned, 64)
	e, ctx := f.record(s), t.Context()
	round := func() { f.ok(errors.Join(f.Copy(s, gpu, pinned, 64), f.Record(e, s), f.Await(ctx, e))) }
	before := lib.Calls("")
	round()
	// Each has a push and a pop around it, and the query two exchanges of the capture mode.
	if calls := lib.Calls("") - before; calls != 11 {
		t.Errorf("a copy and a wait made %d calls, want 11", calls)
	}
	if garbage := testing.AllocsPerRun(100, round); garbage > 0 && !standin.Race() {
		t.Errorf("a copy and a wait made %v allocations", garbage)
	}
}
