// Package testdev opens the device that tests run on: the one that $GPUMEM_DEVICE names, else the default.
// [Rig] holds such a device with the helpers that most tests need.
package testdev

import (
	"cmp"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
)

// OnGPU is whether $GPUMEM_DEVICE named a GPU when the tests started.
var OnGPU = strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda")

// Open opens the device for one test, which fails if it leaks a buffer.
func Open(tb testing.TB, opts ...gpumem.Option) *gpumem.Device {
	tb.Helper()
	keepContext()
	dev, err := gpumem.Open("", opts...)
	return closeAtEnd(tb, dev, err)
}

// OpenNamed is Open for a device of the test's choice, such as a stand-in.
func OpenNamed(tb testing.TB, name string, opts Options) *gpumem.Device {
	tb.Helper()
	dev, err := OpenCore(name, opts)
	return closeAtEnd(tb, (*gpumem.Device)(dev), err)
}

func closeAtEnd(tb testing.TB, dev *gpumem.Device, err error) *gpumem.Device {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := dev.Close(); err != nil {
			tb.Error(err)
		}
	})
	return dev
}

// keepContext leaves one device open for the life of the process, because a GPU's context takes a good part of a
// second to start again after its last user has closed.
var keepContext = sync.OnceFunc(func() { _, _ = gpumem.Open("") })

// OpenWrapped opens a device whose driver calls can be counted and made to fail.
func OpenWrapped(name string) (*gpumem.Device, *faulty.Device, error) {
	return OpenWith(name, Options{}, nil)
}

// OpenWith is OpenWrapped with settings. prepare, if any, sees the wrapper before the device does.
func OpenWith(name string, opts Options, prepare func(*faulty.Device)) (*gpumem.Device, *faulty.Device, error) {
	keepContext()
	var wrapper *faulty.Device
	opts.Wrap = func(drv driver.Device) driver.Device {
		if wrapper = faulty.Wrap(drv); prepare != nil {
			prepare(wrapper)
		}
		return wrapper
	}
	dev, err := OpenCore(name, opts)
	return (*gpumem.Device)(dev), wrapper, err
}

// Options are the settings of a test's device.
type Options struct {
	Logger       *slog.Logger
	HostCapacity int
	// Library is the path of a stand-in to load instead of the CUDA driver.
	Library string
	// Wrap puts a layer around the driver.
	Wrap func(driver.Device) driver.Device
}

// OpenCore is gpumem.Open with those settings.
func OpenCore(name string, opts Options) (*core.Device, error) {
	logger := cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	drv, err := backends.Open(name, backends.Config{Logger: logger, HostCapacity: opts.HostCapacity, Library: opts.Library})
	if err != nil {
		return nil, err
	}
	if opts.Wrap != nil {
		drv = opts.Wrap(drv)
	}
	return ops.NewDevice(drv, logger)
}

// NewStream makes a stream that closes with its device.
func NewStream(tb testing.TB, dev *gpumem.Device) *gpumem.Stream {
	tb.Helper()
	s, err := dev.NewStream()
	if err != nil {
		tb.Fatal(err)
	}
	return s
}

// Stall holds back the work queued on s from now until resume is called, or the test ends.
func Stall(tb testing.TB, s *gpumem.Stream) (resume func()) {
	tb.Helper()
	gate := make(chan struct{})
	resume = sync.OnceFunc(func() { close(gate) })
	tb.Cleanup(resume)
	if err := s.Run(func([][]byte) error { <-gate; return nil }); err != nil {
		tb.Fatal(err)
	}
	return resume
}

// NeedLinux skips the test on other systems, which lack what it names.
func NeedLinux(tb testing.TB, what string) {
	tb.Helper()
	if runtime.GOOS != "linux" {
		tb.Skipf("only Linux has %s", what)
	}
}
