package drivertest

import (
	"context"
	"errors"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

var eventCases = []testCase{
	{"UnrecordedEventIsDone", testUnrecordedEventIsDone},
	{"WaitKeepsItsRecord", testWaitKeepsItsRecord},
	{"Elapsed", testElapsed},
	{"AwaitCancelled", testAwaitCancelled},
	{"ManyWaiters", testManyWaiters},
	{"LostDevice", testLostDevice},
}

func testUnrecordedEventIsDone(f *fixture) {
	e := f.event(false)
	f.wantDone("a new event", e, true)
	f.await(e)
	f.ok(f.dev.Wait(f.main, e))
	f.sync(f.main)
}

// Neither recording the event again nor destroying it frees a stream that already waits.
func testWaitKeepsItsRecord(f *fixture) {
	producer, bystander := f.stream(), f.stream()
	addr, src := f.alloc(driver.GPU, 64), f.staged(pattern(64))
	dst := f.staged(repeated(0, 64))
	e, err := f.dev.NewEvent(false)
	f.ok(err)
	release := f.stall(producer)
	f.ok(f.dev.Copy(producer, addr, src, 64))
	f.ok(f.dev.Record(e, producer))
	f.wantDone("an event behind a stall", e, false)
	f.ok(f.dev.Wait(f.main, e))

	f.ok(f.dev.Record(e, bystander))
	f.await(e)
	f.ok(f.dev.DestroyEvent(e))
	f.ok(f.dev.Copy(f.main, dst, addr, 64))
	end := f.record(f.main)
	pause()
	f.wantDone("the waiting stream", end, false)
	release()
	f.await(end)
	f.wantHostBytes("what the waiting stream read", dst, pattern(64))
}

func testElapsed(f *fixture) {
	start, end, began := f.event(true), f.event(true), time.Now()
	f.ok(f.dev.Record(start, f.main))
	f.ok(f.dev.Run(f.main, pause))
	f.ok(f.dev.Record(end, f.main))
	f.await(end)
	elapsed, err := f.dev.Elapsed(start, end)
	f.ok(err)
	// The factors allow for a device with a clock of its own.
	if most := time.Since(began); elapsed < grace/2 || elapsed > 2*most {
		f.Errorf("Elapsed = %v, want between %v and %v", elapsed, grace, most)
	}
}

func testAwaitCancelled(f *fixture) {
	release := f.stall(f.main)
	e := f.record(f.main)
	ctx, cancel := context.WithTimeout(f.Context(), grace)
	defer cancel()
	f.wantError("Await past its deadline", f.dev.Await(ctx, e), context.DeadlineExceeded)

	ctx, cancel = context.WithCancel(f.Context())
	time.AfterFunc(grace, cancel)
	f.wantError("a cancelled Await", f.dev.Await(ctx, e), context.Canceled)
	f.wantError("an Await cancelled beforehand", f.dev.Await(ctx, e), context.Canceled)
	f.wantDone("after cancelled waits", e, false)
	release()
	f.await(e)
}

func testManyWaiters(f *fixture) {
	const waiters, events = 10_000, 100
	release := f.stall(f.main)
	var recorded [events]driver.Event
	for i := range recorded {
		recorded[i] = f.record(f.main)
	}
	threads := pprof.Lookup("threadcreate")
	before := threads.Count()
	ctx, cancel := context.WithTimeout(f.Context(), patience)
	defer cancel()

	var started, finished sync.WaitGroup
	errs := make(chan error, waiters)
	started.Add(waiters)
	for i := range waiters {
		finished.Go(func() {
			started.Done()
			errs <- f.dev.Await(ctx, recorded[i%events])
		})
	}
	started.Wait()
	time.Sleep(5 * grace)
	if early := len(errs); early > 0 {
		f.Errorf("%d waiters returned while the stream was stalled", early)
	}
	release()
	finished.Wait()
	for range waiters {
		f.ok(<-errs)
	}
	if added := threads.Count() - before; added > waiters/20 {
		f.Errorf("%d waiters made %d threads", waiters, added)
	}
}

func testLostDevice(f *fixture) {
	addr, ran := f.alloc(driver.GPU, 64), new(atomic.Bool)
	release := f.stall(f.main)
	f.ok(f.dev.Run(f.main, func() { ran.Store(true) }))
	e, woken := f.record(f.main), make(chan error, 1)
	go func() { woken <- f.dev.Await(f.Context(), e) }()
	pause()

	cause := errors.New("tripped by the test")
	f.tripped = true
	f.wantError("Trip", f.dev.Latch().Trip(cause), driver.ErrDeviceLost)
	f.wantError("a waiter", receive(f, "the waiter to wake", woken), cause)
	f.wantError("Fill", f.dev.Fill(f.main, addr, 0, 1, 64), cause)
	f.wantError("Run", f.dev.Run(f.main, func() { ran.Store(true) }), cause)
	f.wantError("Record", f.dev.Record(e, f.main), cause)
	f.wantError("Await", f.dev.Await(f.Context(), e), cause)
	release()
	pause()
	if ran.Load() {
		f.Error("a function ran after the device was lost")
	}
}
