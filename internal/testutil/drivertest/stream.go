package drivertest

import (
	"math"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

var streamCases = []testCase{
	{"StreamIdle", testStreamIdle},
	{"StreamID", testStreamID},
	{"Synchronize", testSynchronize},
	{"Adopt", testAdopt},
	{"AdoptDefaultStream", testAdoptDefaultStream},
	{"DestroyWithWorkQueued", testDestroyWithWorkQueued},
	{"RunIsInStreamOrder", testRunIsInStreamOrder},
	{"RunsAreIndependent", testRunsAreIndependent},
	{"RunMayCallTheDevice", testRunMayCallTheDevice},
}

func pause() { time.Sleep(grace) }

func (f *fixture) wantIdle(what string, s driver.Stream, want bool) {
	f.Helper()
	if idle, err := f.dev.StreamIdle(s); idle != want || err != nil {
		f.Errorf("%s: StreamIdle = %t, %v; want %t", what, idle, err, want)
	}
}

func testStreamIdle(f *fixture) {
	f.wantIdle("a new stream", f.main, true)
	release := f.stall(f.main)
	f.wantIdle("a stalled stream", f.main, false)
	if capturing, err := f.dev.Capturing(f.main); capturing || err != nil {
		f.Errorf("Capturing = %t, %v on an ordinary stream", capturing, err)
	}
	release()
	f.sync(f.main)
	f.wantIdle("after its last event", f.main, true)
}

func testStreamID(f *fixture) {
	seen := map[uint64]bool{}
	for range 4 {
		s, err := f.dev.NewStream(0)
		f.ok(err)
		id, err := f.dev.StreamID(s)
		f.ok(err)
		if again, err := f.dev.StreamID(s); seen[id] || again != id || err != nil {
			f.Errorf("a stream has the ID %d and then %d (%v), after streams with %v", id, again, err, seen)
		}
		seen[id] = true
		f.ok(f.dev.DestroyStream(s))
	}
}

func testSynchronize(f *fixture) {
	s, err := f.dev.NewStream(0)
	f.ok(err)
	release := f.stall(s)
	f.ok(f.dev.DestroyStream(s))
	done := make(chan error, 1)
	go func() { done <- f.dev.Synchronize() }()
	if pause(); len(done) > 0 {
		f.Errorf("Synchronize returned before a destroyed stream's work had run")
	}
	release()
	f.ok(<-done)
}

func testAdopt(f *fixture) {
	var priorities []int
	for _, asked := range []int{math.MinInt, 0, math.MaxInt} {
		s, err := f.dev.NewStream(asked)
		f.ok(err)
		for range 2 {
			priority, err := f.dev.AdoptStream(s)
			f.ok(err)
			priorities = append(priorities, priority)
		}
		f.ok(f.dev.ForgetStream(s))
		f.ok(f.dev.ForgetStream(s))
		f.sync(s) // it is still its owner's
		f.ok(f.dev.DestroyStream(s))
	}
	if !slices.IsSorted(priorities) || priorities[0] < -100 || priorities[2] != 0 || priorities[5] > 100 {
		f.Errorf("the least, zero and greatest priority, each read twice, became %v", priorities)
	}
}

func testAdoptDefaultStream(f *fixture) {
	const legacy, perThread = 1, 2
	addr := f.alloc(driver.GPU, 64)
	for _, s := range []driver.Stream{0, legacy} {
		_, err := f.dev.AdoptStream(s)
		f.ok(err)
		f.ok(f.dev.Fill(s, addr, uint32(s+7), 1, 64))
		f.sync(s)
		f.ok(f.dev.ForgetStream(s))
		f.wantBytes("a fill on the default stream", addr, repeated(byte(s+7), 64))
	}
	if _, err := f.dev.AdoptStream(perThread); err == nil {
		f.Error("the per-thread default stream was adopted")
	}
}

func testDestroyWithWorkQueued(f *fixture) {
	addr, ran := f.alloc(driver.GPU, 64), make(chan struct{})
	f.write(addr, pattern(64))
	doomed, err := f.dev.NewStream(0)
	f.ok(err)
	release := f.stall(doomed)
	f.ok(f.dev.Fill(doomed, addr, 9, 1, 64))
	f.ok(f.dev.Run(doomed, func() { close(ran) }))
	end := f.record(doomed)
	f.ok(f.dev.DestroyStream(doomed))

	f.wantIdle("a new stream, which may have the same handle", f.stream(), true)
	f.wantDone("the destroyed stream's event", end, false)
	release()
	receive(f, "the destroyed stream's function", ran)
	f.await(end)
	f.wantBytes("the destroyed stream's fill", addr, repeated(9, 64))
}

func testRunIsInStreamOrder(f *fixture) {
	const rounds = 50
	device, in, out := f.alloc(driver.GPU, 1), f.staged([]byte{0}), f.staged([]byte{0})
	seen := make(chan byte, rounds)
	for range rounds {
		f.ok(f.dev.Copy(f.main, device, in, 1))
		f.ok(f.dev.Copy(f.main, out, device, 1))
		f.ok(f.dev.Run(f.main, func() {
			value := driver.Bytes(out, 1)[0]
			if value == 0 {
				pause() // later work would now overtake, if it could
			}
			driver.Bytes(in, 1)[0] = value + 1
			seen <- value
		}))
	}
	f.sync(f.main)
	if len(seen) != rounds {
		f.Fatalf("%d of %d functions had run when the stream finished", len(seen), rounds)
	}
	for want := range byte(rounds) {
		if got := <-seen; got != want {
			f.Fatalf("function %d saw the value %d", want, got)
		}
	}
}

func testRunsAreIndependent(f *fixture) {
	second, third, addr := f.stream(), f.stream(), f.alloc(driver.GPU, 64)
	f.ok(f.dev.Fill(third, addr, 0, 1, 64)) // a GPU may load the fill's kernel now, which can wait for every stream
	f.sync(third)
	releaseFirst, releaseSecond := f.stall(f.main), f.stall(second)
	first := f.record(f.main)

	f.ok(f.dev.Fill(third, addr, 1, 1, 64))
	f.stall(third)()
	f.sync(third)
	releaseSecond()
	f.sync(second)
	f.wantDone("the stream that is still stalled", first, false)
	releaseFirst()
	f.await(first)
}

func testRunMayCallTheDevice(f *fixture) {
	other, e, result := f.stream(), f.event(false), make(chan error, 1)
	f.ok(f.dev.Run(f.main, func() {
		err := f.dev.Record(e, other)
		if err == nil {
			err = f.dev.Await(f.Context(), e)
		}
		result <- err
	}))
	f.ok(receive(f, "a function that waits for another stream", result))
	f.sync(f.main)
}
