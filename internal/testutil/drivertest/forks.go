package drivertest

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

var forkCases = []testCase{
	{"CaptureForksAndJoins", testCaptureForksAndJoins},
	{"BranchesFollowTheLaunchingStream", testBranchesFollowTheLaunchingStream},
	{"UnjoinedCapture", testUnjoinedCapture},
	{"CapturedEventIsRecordedAgain", testCapturedEventIsRecordedAgain},
	{"CapturedEventCannotBeQueried", testCapturedEventCannotBeQueried},
	{"CaptureCannotWaitForOutsideWork", testCaptureCannotWaitForOutsideWork},
	{"CapturesCannotMerge", testCapturesCannotMerge},
}

// follow makes s wait for first, by an event that is destroyed at once.
func (f *fixture) follow(s, first driver.Stream) {
	f.Helper()
	e, err := f.dev.NewEvent(false)
	f.ok(err)
	f.ok(f.dev.Record(e, first))
	f.ok(f.dev.Wait(s, e))
	f.ok(f.dev.DestroyEvent(e))
}

func (f *fixture) wantCapturing(want bool, streams ...driver.Stream) {
	f.Helper()
	for _, s := range streams {
		if got, err := f.dev.Capturing(s); got != want || err != nil {
			f.Errorf("Capturing(%#x) = %t, %v, want %t", s, got, err, want)
		}
	}
}

// captureWithMistake drops the outcome, since the mistake may or may not have spoiled the capture.
func (f *fixture) captureWithMistake(origin driver.Stream, queue func()) {
	f.Helper()
	if g, err := f.tryCapture(origin, queue); err == nil {
		f.ok(f.dev.DestroyGraph(g))
	}
	f.wantCapturing(false, origin)
}

// The bytes pass from branch to branch, and the last branch is joined only through another.
func testCaptureForksAndJoins(f *fixture) {
	const size = bytesize.MiB
	var at [5]uintptr
	for i := range at {
		at[i] = f.alloc(driver.GPU, size)
	}
	left, right, earlier := f.stream(), f.stream(), f.alloc(driver.GPU, 64)
	f.ok(f.dev.Fill(left, earlier, 1, 1, 64))
	g := f.capture(func() {
		f.ok(f.dev.Copy(f.main, at[1], at[0], size))
		f.wantCapturing(false, left, right)
		f.follow(left, f.main)
		f.ok(f.dev.Copy(left, at[2], at[1], size))
		f.follow(right, left)
		f.ok(f.dev.Copy(right, at[3], at[2], size))
		f.follow(left, right)
		f.follow(f.main, left)
		f.ok(f.dev.Copy(f.main, at[4], at[3], size))
		f.wantCapturing(true, f.main, left, right)
	})
	f.later(func() error { return f.dev.DestroyGraph(g) })
	f.wantCapturing(false, f.main, left, right)
	f.sync(left)
	f.wantBytes("work from before the fork", earlier, repeated(1, 64))
	f.write(earlier, repeated(2, 64))
	for i, s := range []driver.Stream{f.main, left, right} {
		f.ok(f.dev.Fill(s, at[0], uint32(3+i), 1, size))
		f.ok(f.dev.LaunchGraph(g, s))
		f.sync(s)
		f.wantBytes("the last copy", at[4], repeated(byte(3+i), size))
	}
	f.wantBytes("what the graph must not replay", earlier, repeated(2, 64))
}

// The origin has no work, so nothing but the launch itself orders the branch.
func testBranchesFollowTheLaunchingStream(f *fixture) {
	const size = 64
	side, src, dst, out := f.stream(), f.alloc(driver.GPU, size), f.alloc(driver.GPU, size), f.alloc(driver.Pinned, size)
	g := f.capture(func() {
		f.follow(side, f.main)
		f.ok(f.dev.Copy(side, dst, src, size))
		f.follow(f.main, side)
	})
	f.later(func() error { return f.dev.DestroyGraph(g) })
	f.write(src, repeated(1, size))
	f.ok(f.dev.LaunchGraph(g, f.main)) // A first launch may allocate, and so wait for a stall.
	release := f.stallAWhile()
	f.ok(f.dev.Fill(f.main, src, 2, 1, size))
	f.ok(f.dev.LaunchGraph(g, f.main))
	f.ok(f.dev.Copy(f.main, out, dst, size))
	pause()
	release()
	f.sync(f.main)
	f.wantHostBytes("the branch's copy", out, repeated(2, size))
}

func testUnjoinedCapture(f *fixture) {
	side, addr := f.stream(), f.alloc(driver.GPU, 64)
	f.write(addr, repeated(1, 64))
	for _, joinedEarlier := range []bool{false, true} {
		_, err := f.tryCapture(f.main, func() {
			f.ok(f.dev.Fill(f.main, addr, 2, 1, 64))
			f.follow(side, f.main)
			if joinedEarlier {
				f.ok(f.dev.Fill(side, addr, 3, 1, 64))
				f.follow(f.main, side)
			}
			f.ok(f.dev.Fill(side, addr, 4, 1, 64))
		})
		f.wantError("EndCapture", err, driver.ErrUnjoined)
		f.wantCapturing(false, f.main, side)
		f.sync(side)
		f.wantBytes("after the failed capture", addr, repeated(1, 64))
	}
}

func testCapturedEventIsRecordedAgain(f *fixture) {
	side, e := f.stream(), f.event(false)
	f.ok(f.dev.DestroyGraph(f.capture(func() { f.ok(f.dev.Record(e, f.main)) })))
	f.ok(f.dev.Record(e, f.main))
	f.ok(f.dev.Wait(side, e))
	f.wantCapturing(false, side)
	f.await(e)
}

func testCapturedEventCannotBeQueried(f *fixture) {
	e := f.event(false)
	f.captureWithMistake(f.main, func() {
		f.ok(f.dev.Record(e, f.main))
		if _, err := f.dev.EventDone(e); err == nil {
			f.Error("a captured event was queried")
		}
	})
}

// The work is unfinished, in case CUDA overlooks a wait that has nothing left to wait for.
func testCaptureCannotWaitForOutsideWork(f *fixture) {
	origin, release := f.stream(), f.stallAWhile()
	outside := f.record(f.main)
	f.captureWithMistake(origin, func() {
		defer release()
		if f.dev.Wait(origin, outside) == nil {
			f.Error("a capture waited for work outside it")
		}
	})
}

func testCapturesCannotMerge(f *fixture) {
	other, e, addr := f.stream(), f.event(false), f.alloc(driver.GPU, 64)
	f.captureWithMistake(f.main, func() {
		f.ok(f.dev.Fill(f.main, addr, 1, 1, 64))
		f.ok(f.dev.Record(e, f.main))
		f.captureWithMistake(other, func() {
			if f.dev.Wait(other, e) == nil {
				f.Error("a capture waited for another")
			}
		})
	})
}
