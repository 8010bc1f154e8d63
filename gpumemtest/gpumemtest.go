// Package gpumemtest finds leaks and stream races in an ordinary go test, with or without a GPU.
//
// [Open] gives a test a device that checks how it is used. [Stall] and [FailAlloc] bring about the delays and the
// failures that a program must survive.
//
// # Races
//
// Two operations race if they are on different streams, share a byte, at least one writes it, and nothing orders
// them. The check is made as work is queued, so a race is reported even if the first operation had long finished.
//
// Copies, batches, fills, uploads, downloads and graph launches count as what they read and write.
// [gpumem.Stream.Run] counts as writing all of each buffer that it names, or as reading one that is read-only (see
// [gpumem.Buffer.AsReadOnly]). [gpumem.Buffer.Ptr] and [gpumem.Buffer.Bytes] count as nothing, since what is done
// with their results cannot be seen.
//
// Work is ordered by [gpumem.Stream.Wait], and by queueing it after a Sync, a Download or an [gpumem.Event.Done] that
// says true, on any goroutine. Sleeping, and a channel that a function given to Run sends on, order nothing.
package gpumemtest

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
)

// Open opens the device that $GPUMEM_DEVICE names, or else the default, and closes it when the test ends. The test
// fails if a buffer is still live when its device or allocator closes, and is told where it was allocated.
//
// On the host device the test also fails on a race between streams, and memory is filled with [Poison] when it is
// allocated and when it is freed. On a GPU those two are off, and the test's log says so.
//
// Free with defer, or in a cleanup that is registered after Open, so that it comes before the check.
func Open(tb testing.TB, opts ...gpumem.Option) *gpumem.Device {
	tb.Helper()
	dev, err := gpumem.Open("", opts...)
	if err != nil {
		tb.Fatal(err)
	}
	if info := (*core.Device)(dev).Info(); info.CUDA {
		keepContext.Do(func() { _, _ = gpumem.Open(info.Name()) }) // Without it, later tests are only slower.
	}
	watch(tb, dev)
	return dev
}

func watch(tb testing.TB, dev *gpumem.Device) {
	tb.Helper()
	leaks, races := newLeaks(), newRaces()
	tb.Cleanup(func() {
		tb.Helper()
		for _, report := range append(leaks.reports(dev.Close()), races.reports()...) {
			tb.Error(report)
		}
	})

	d := (*core.Device)(dev)
	observer := core.Observer{Stacks: true, See: leaks.onChange, Holders: leaks.noteClosing}
	if d.Info().CPUAccess {
		poison := poisoner{d}
		observer.Prepare, observer.Release, observer.Race = poison.onAlloc, poison.onFree, races.add
	} else {
		tb.Logf("gpumemtest: on %v leaks are checked, but race detection and poisoning are off; set GPUMEM_DEVICE=host for those", dev)
	}
	if _, err := d.Observe(observer); err != nil {
		tb.Fatalf("gpumemtest: %v", err)
	}
}

// keepContext leaves one GPU open for the life of the process, because its context takes a good part of a second to
// start again after its last user has closed.
var keepContext sync.Once

// Stall holds back the work queued on s from now until resume is called, or the test ends. Calling resume again does
// nothing. A deferred Close of the device would wait for the stream, so defer resume after it.
//
// On a GPU, stall only a few streams at once, since streams share the hardware's queues. Calls that wait for the whole
// device, such as loading a module or freeing [gpumem.Direct] memory, wait for a stalled stream too.
func Stall(tb testing.TB, s *gpumem.Stream) (resume func()) {
	tb.Helper()
	resumed, ended := make(chan struct{}), tb.Context().Done() // The context ends before any cleanup runs.
	err := s.Run(func([][]byte) error {
		select {
		case <-resumed:
		case <-ended:
		}
		return nil
	})
	if err != nil {
		tb.Fatalf("gpumemtest: stall: %v", err)
	}
	return sync.OnceFunc(func() { close(resumed) })
}

// FailAlloc makes the nth allocation from now, counting from 1, fail with [gpumem.ErrOutOfMemory]. It counts every
// buffer asked of any of the device's allocators, and every Resize that needs memory. An AllocWait fails at once.
//
// stop reports whether the failure has happened, and calls it off if not. The end of the test calls it off too.
func FailAlloc(tb testing.TB, dev *gpumem.Device, n int) (stop func() (failed bool)) {
	tb.Helper()
	if n < 1 {
		tb.Fatalf("gpumemtest: fail allocation %d: the first is number 1", n)
	}
	var asked atomic.Int64
	detach, err := (*core.Device)(dev).Observe(core.Observer{Refuse: func(*core.Allocator, int) error {
		if asked.Add(1) == int64(n) {
			return fmt.Errorf("gpumemtest.FailAlloc refused allocation %d", n)
		}
		return nil
	}})
	if err != nil {
		tb.Fatalf("gpumemtest: fail allocation %d: %v", n, err)
	}
	tb.Cleanup(detach)
	return func() bool {
		detach()
		return asked.Load() >= int64(n)
	}
}
