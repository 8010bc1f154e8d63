package cuda

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

const (
	testPiece = 4 * bytesize.MiB
	patience  = 30 * time.Second
)

// gpuOrdinal is the GPU that $GPUMEM_DEVICE names. It skips the test if that names none.
func gpuOrdinal(t *testing.T) (ordinal int) {
	t.Helper()
	name := os.Getenv("GPUMEM_DEVICE")
	if !strings.HasPrefix(name, "cuda") {
		t.Skip("GPUMEM_DEVICE names no GPU")
	}
	if _, err := fmt.Sscanf(name, "cuda:%d", &ordinal); err != nil && name != "cuda" {
		t.Fatalf("GPUMEM_DEVICE=%s: %v", name, err)
	}
	return ordinal
}

// fixture is a device whose objects are released when the test ends.
type fixture struct {
	*Device
	t *testing.T
}

func open(t *testing.T, ordinal int, library string) fixture {
	t.Helper()
	d, err := Open(ordinal, Config{Library: library, PinPiece: testPiece})
	f := fixture{d, t}
	f.ok(err)
	f.later(d.Close)
	return f
}

func openStandIn(t *testing.T, cfg standin.Config) (fixture, *standin.Driver) {
	t.Helper()
	lib := standin.New(t, cfg)
	return open(t, 0, lib.Path), lib
}

// onBoth runs a test on the stand-in and, if one is named, on the GPU.
func onBoth(t *testing.T, test func(*testing.T, fixture)) {
	t.Run("standin", func(t *testing.T) {
		f, _ := openStandIn(t, standin.Config{LargestRegistration: testPiece})
		test(t, f)
	})
	t.Run("gpu", func(t *testing.T) { test(t, open(t, gpuOrdinal(t), "")) })
}

func (f fixture) ok(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f fixture) later(release func() error) {
	f.t.Helper()
	f.t.Cleanup(func() {
		if err := release(); err != nil && f.latch.Err() == nil {
			f.t.Errorf("clean-up: %v", err)
		}
	})
}

func (f fixture) stream() driver.Stream {
	f.t.Helper()
	s, err := f.NewStream(0)
	f.ok(err)
	f.later(func() error { return f.DestroyStream(s) })
	return s
}

func (f fixture) alloc(kind driver.Kind, size int) uintptr {
	f.t.Helper()
	addr, err := f.Alloc(kind, size)
	f.ok(err)
	f.later(func() error { return f.Free(kind, addr, size) })
	return addr
}

func (f fixture) record(s driver.Stream) driver.Event {
	f.t.Helper()
	e, err := f.NewEvent(false)
	f.ok(err)
	f.later(func() error { return f.DestroyEvent(e) })
	f.ok(f.Record(e, s))
	return e
}

func (f fixture) sync(s driver.Stream) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	f.ok(f.Await(ctx, f.record(s)))
}

// stall holds s back until release is called or the test ends.
func (f fixture) stall(s driver.Stream) (release func()) {
	f.t.Helper()
	ctx, release := context.WithCancel(f.t.Context())
	f.ok(f.Run(s, func() { <-ctx.Done() }))
	return release
}

// locked reads something under its mutex.
func locked[T any](mu *sync.Mutex, read func() T) T {
	mu.Lock()
	defer mu.Unlock()
	return read()
}

func wantMessage(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("the error is %q, want it to mention %q", err, part)
		}
	}
}
