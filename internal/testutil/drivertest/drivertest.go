// Package drivertest checks a driver.Device against its contract.
//
// The suite runs on real GPUs too. So it makes no forbidden call but those that CUDA documents an error for, and while
// a stream is stalled it allocates, frees and maps nothing directly, since CUDA may wait for the stream there.
package drivertest

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

const (
	// patience bounds waits that should end at once.
	patience = 30 * time.Second
	// grace is how long work that must not run is given to show that it does.
	grace = 20 * time.Millisecond
)

// Run tests the contract. Each case opens a device of its own and closes it; one of them trips its latch.
func Run(t *testing.T, open func(t *testing.T) driver.Device) {
	t.Helper()
	for _, group := range [][]testCase{
		memoryCases, virtualCases, poolCases, streamCases, eventCases, workCases, sharingCases, kernelCases, graphCases, forkCases,
	} {
		for _, c := range group {
			t.Run(c.name, func(t *testing.T) {
				f := &fixture{T: t, dev: open(t)}
				f.optional = f.dev.Optional()
				f.later(f.dev.Close)
				f.main = f.stream()
				c.run(f)
			})
		}
	}
}

type testCase struct {
	name string
	run  func(*fixture)
}

// fixture makes objects that are released when the test ends, and ends the test at any error.
type fixture struct {
	*testing.T
	dev      driver.Device
	optional driver.Extensions
	main     driver.Stream
	tripped  bool // the test has lost the device on purpose
}

func (f *fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) wantError(what string, got, want error) {
	f.Helper()
	if !errors.Is(got, want) {
		f.Errorf("%s: got error %v, want %v", what, got, want)
	}
}

func (f *fixture) later(release func() error) {
	f.Helper()
	f.Cleanup(func() {
		if err := release(); err != nil && (!f.tripped || !errors.Is(err, driver.ErrDeviceLost)) {
			f.Errorf("clean-up: %v", err)
		}
	})
}

func (f *fixture) need(feature driver.Feature) {
	f.Helper()
	if err := f.dev.Supports(feature); err != nil {
		f.Skip(err)
	}
}

func (f *fixture) stream() driver.Stream {
	f.Helper()
	s, err := f.dev.NewStream(0)
	f.ok(err)
	f.later(func() error { return f.dev.DestroyStream(s) })
	return s
}

func (f *fixture) event(timing bool) driver.Event {
	f.Helper()
	e, err := f.dev.NewEvent(timing)
	f.ok(err)
	f.later(func() error { return f.dev.DestroyEvent(e) })
	return e
}

func (f *fixture) alloc(kind driver.Kind, size int) uintptr {
	f.Helper()
	addr, err := f.dev.Alloc(kind, size)
	f.ok(err)
	f.later(func() error { return f.dev.Free(kind, addr, size) })
	return addr
}

// record returns a new event at the end of s.
func (f *fixture) record(s driver.Stream) driver.Event {
	f.Helper()
	e := f.event(false)
	f.ok(f.dev.Record(e, s))
	return e
}

func (f *fixture) await(e driver.Event) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), patience)
	defer cancel()
	f.ok(f.dev.Await(ctx, e))
}

func (f *fixture) sync(s driver.Stream) {
	f.Helper()
	f.await(f.record(s))
}

func (f *fixture) wantDone(what string, e driver.Event, want bool) {
	f.Helper()
	done, err := f.dev.EventDone(e)
	f.ok(err)
	if done != want {
		f.Errorf("%s: done is %t, want %t", what, done, want)
	}
}

// stall blocks s until release is called or the test ends. It returns once the stream has reached the block.
func (f *fixture) stall(s driver.Stream) (release func()) {
	f.Helper()
	entered, gate := make(chan struct{}), make(chan struct{})
	release = sync.OnceFunc(func() { close(gate) })
	ended := f.Context().Done() // closed before any clean-up, which might wait for the stream
	f.ok(f.dev.Run(s, func() {
		close(entered)
		select {
		case <-gate:
		case <-ended:
		}
	}))
	receive(f, "the stall to begin", entered)
	return release
}

func receive[T any](f *fixture, what string, c <-chan T) (value T) {
	f.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		f.Fatalf("timed out waiting for %s", what)
	}
	return value
}

// staged returns pinned memory that holds data.
func (f *fixture) staged(data []byte) uintptr {
	f.Helper()
	addr := f.alloc(driver.Pinned, len(data))
	copy(driver.Bytes(addr, len(data)), data)
	return addr
}

func (f *fixture) write(dst uintptr, data []byte) {
	f.Helper()
	f.ok(f.dev.Copy(f.main, dst, f.staged(data), len(data)))
	f.sync(f.main)
}

// wantBytes reads device memory, in the order of the main stream.
func (f *fixture) wantBytes(what string, src uintptr, want []byte) {
	f.Helper()
	staging := f.alloc(driver.Pinned, len(want))
	f.ok(f.dev.Copy(f.main, staging, src, len(want)))
	f.sync(f.main)
	f.wantHostBytes(what, staging, want)
}

func (f *fixture) wantHostBytes(what string, addr uintptr, want []byte) {
	f.Helper()
	for i, got := range driver.Bytes(addr, len(want)) {
		if got != want[i] {
			f.Fatalf("%s: byte %d of %d is %#x, want %#x", what, i, len(want), got, want[i])
		}
	}
}

// pattern has a prime period, so that bytes moved by a power of two do not match.
func pattern(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(1 + i%251)
	}
	return data
}

func repeated(value byte, size int) []byte { return bytes.Repeat([]byte{value}, size) }
