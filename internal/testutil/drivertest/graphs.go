package drivertest

import (
	"runtime"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

var graphCases = []testCase{
	{"GraphRunsOnlyWhenLaunched", graphRunsWhenLaunched},
	{"EarlierEventServesDuringACapture", earlierEventServes},
	{"GraphFollowsNewPages", graphFollowsNewPages},
}

// capture returns a graph of what queue puts on the main stream, for the caller to destroy.
func (f *fixture) capture(queue func()) driver.Graph {
	f.Helper()
	g, err := f.tryCapture(f.main, queue)
	f.ok(err)
	return g
}

// tryCapture returns what EndCapture does.
func (f *fixture) tryCapture(origin driver.Stream, queue func()) (g driver.Graph, err error) {
	f.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	f.ok(f.dev.BeginCapture(origin))
	defer func() { g, err = f.dev.EndCapture(origin) }()
	queue()
	return 0, nil
}

// stallAWhile stalls the main stream, and fails the test instead of hanging it if a call waits for that.
func (f *fixture) stallAWhile() (release func()) {
	release = f.stall(f.main)
	watchdog := time.AfterFunc(5*time.Second, func() {
		f.Error("a call waited for a stalled stream")
		release()
	})
	f.Cleanup(func() { watchdog.Stop() })
	return release
}

func graphRunsWhenLaunched(f *fixture) {
	const size = 64
	src, dst, other := f.alloc(driver.GPU, size), f.alloc(driver.GPU, size), f.stream()
	f.write(dst, repeated(1, size))
	g := f.capture(func() {
		if capturing, err := f.dev.Capturing(f.main); !capturing || err != nil {
			f.Errorf("Capturing = %t, %v", capturing, err)
		}
		f.ok(f.dev.Fill(f.main, src, 2, 1, size))
		f.ok(f.dev.Copy(f.main, dst, src, size))
	})
	f.wantBytes("before a launch", dst, repeated(1, size))
	f.ok(f.dev.LaunchGraph(g, other))
	f.sync(other)
	f.wantBytes("after a launch", dst, repeated(2, size))

	f.write(dst, repeated(3, size))
	release := f.stallAWhile()
	f.ok(f.dev.LaunchGraph(g, f.main))
	f.ok(f.dev.DestroyGraph(g))
	release()
	f.wantBytes("after a launch that outlived its graph", dst, repeated(2, size))
}

// Housekeeping during a capture relies on this.
func earlierEventServes(f *fixture) {
	other := f.stream()
	release := f.stallAWhile()
	before := f.record(f.main)
	f.ok(f.dev.DestroyGraph(f.capture(func() {
		f.ok(f.dev.Wait(other, before))
		after := f.record(other)
		f.wantDone("the event behind a stall", before, false)
		f.wantDone("the stream that waits for it", after, false)
		release()
		f.await(after)
		f.wantDone("the event", before, true)
	})))
}

func graphFollowsNewPages(f *fixture) {
	f.need(driver.FeatureVirtualMemory)
	size := f.dev.Info().PageSize
	addr, err := f.optional.Reserve(2 * size)
	f.ok(err)
	f.later(func() error { return f.optional.Unreserve(addr, 2*size) })
	back := func() {
		for _, at := range []uintptr{addr, addr + uintptr(size)} {
			page, err := f.optional.CreatePage(size)
			f.ok(err)
			f.ok(f.optional.Map(at, size, page))
			f.ok(f.optional.ReleasePage(page))
		}
		f.ok(f.optional.Grant(addr, 2*size))
	}
	back()
	f.later(func() error { return f.optional.Unmap(addr, 2*size) })
	seam := addr + uintptr(size) - 32
	g := f.capture(func() {
		f.ok(f.dev.Fill(f.main, seam, 7, 1, 64))
		f.ok(f.dev.Copy(f.main, addr, seam, 64))
	})
	f.later(func() error { return f.dev.DestroyGraph(g) })
	for range 2 {
		f.write(addr, repeated(1, 64))
		f.ok(f.dev.LaunchGraph(g, f.main))
		f.wantBytes("the copy", addr, repeated(7, 64))
		f.ok(f.optional.Unmap(addr, 2*size))
		back()
	}
}
