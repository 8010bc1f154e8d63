package core

import (
	"context"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/internal/driver/host"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

const page = 2 * bytesize.MiB

type noOperations struct{}

func (noOperations) StagingBytes() int { return 0 }

func (noOperations) TrimStaging(context.Context) error { return nil }

func (noOperations) Close() error { return nil }

// openHost opens a host device that can allocate and wait, and has no operations.
func openHost(t *testing.T, capacity int) *Device {
	t.Helper()
	drv := must.Get(host.Open(host.Config{Capacity: capacity}))
	d := NewDevice(drv, slog.New(slog.DiscardHandler), func(*Device) Operations { return noOperations{} })
	t.Cleanup(func() { must.Pass(t, d.Close()) })
	return d
}

// allocate returns a buffer that is freed when the test ends, unless the test does so.
func allocate(t *testing.T, a *Allocator, s *Stream, size int) Buffer {
	b := must.Get(a.Alloc(s, size))
	t.Cleanup(func() { _ = b.Free() })
	return b
}
