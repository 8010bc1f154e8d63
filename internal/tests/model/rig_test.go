package model

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const (
	kib      = bytesize.KiB
	mib      = bytesize.MiB
	page     = 2 * mib
	patience = 10 * time.Second
)

// scaled is a count for a long test, cut down by -short.
func scaled(count int) int {
	if testing.Short() {
		return count / 4
	}
	return count
}

type config = gpumem.AllocatorConfig

// variant is one way for an allocator to get its memory.
type variant struct {
	name string
	config
	resource, noVirtualMemory bool
}

var (
	paged       = variant{name: "paged"}
	chunked     = variant{name: "chunked", config: config{ChunkSize: page}}
	noVirtual   = variant{name: "no-virtual-memory", noVirtualMemory: true}
	resourced   = variant{name: "resource", resource: true}
	pinned      = variant{name: "pinned", config: config{Kind: gpumem.Pinned}}
	driverPool  = variant{name: "driver", config: config{Strategy: gpumem.DriverPool}}
	direct      = variant{name: "direct", config: config{Strategy: gpumem.Direct}}
	streamPools = []variant{paged, chunked, noVirtual, resourced}
	pools       = append(slices.Clip(streamPools), pinned,
		variant{name: "host", config: config{Kind: gpumem.Host}},
		variant{name: "managed", config: config{Kind: gpumem.Managed}})
	variants = append(slices.Clip(pools), driverPool, direct,
		variant{name: "direct-resource", config: direct.config, resource: true},
		variant{name: "direct-pinned", config: config{Strategy: gpumem.Direct, Kind: gpumem.Pinned}},
		variant{name: "direct-host", config: config{Strategy: gpumem.Direct, Kind: gpumem.Host}},
		variant{name: "direct-managed", config: config{Strategy: gpumem.Direct, Kind: gpumem.Managed}})
)

func (v variant) limited(limit int) variant {
	v.Limit = limit
	return v
}

func (v variant) prepare(drv *faulty.Device) {
	if v.noVirtualMemory {
		drv.Hide(driver.FeatureVirtualMemory)
	}
}

func (v variant) open(dev *gpumem.Device) (*gpumem.Allocator, error) {
	if v.resource {
		v.Resource = driverResource{}
	}
	return dev.NewAllocator(v.config)
}

// driverResource draws on the driver, so that the wrapper accounts for its regions.
type driverResource struct{}

func (driverResource) Alloc(r gpumem.Request) (gpumem.Region, error) {
	drv, kind := (*core.Device)(r.Device).Driver(), driver.Kind(r.Kind)
	addr, err := drv.Alloc(kind, r.Size)
	return gpumem.Region{Ptr: addr, Size: r.Size, Tag: func() error { return drv.Free(kind, addr, r.Size) }}, err
}

func (driverResource) Free(r gpumem.Region) error { return r.Tag.(func() error)() } //nolint:errcheck,forcetypeassert // Set above.

// pooled adds to the rig an allocator of one variant, and the wrapper that counts the device's driver calls.
// Tests make their own streams, so S is nil. A test fails if anything is left at its end.
type pooled struct {
	testdev.Rig
	drv  *faulty.Device
	pool *gpumem.Allocator
}

func each(t *testing.T, list []variant, test func(*pooled)) {
	t.Helper()
	for _, v := range list {
		t.Run(v.name, func(t *testing.T) { test(newPooled(t, v)) })
	}
}

func newPooled(t *testing.T, v variant) *pooled { return openPooled(t, v, "", testdev.Options{}) }

func openPooled(t *testing.T, v variant, name string, opts testdev.Options) *pooled {
	t.Helper()
	if v.name == paged.name || v.PageSize != 0 {
		testdev.NeedLinux(t, "pools of pages")
	}
	r := &pooled{Rig: testdev.Rig{TB: t, Ctx: context.Background()}.Within(3 * patience)}
	var err error
	r.Dev, r.drv, err = testdev.OpenWith(name, opts, v.prepare)
	r.OK(err)
	t.Cleanup(func() {
		// A test that has failed has not freed its buffers.
		if err := r.Dev.Close(); err != nil && !t.Failed() {
			t.Error(err)
		}
		if left := r.drv.Outstanding(); len(left) > 0 {
			t.Errorf("left behind: %q", left)
		}
	})
	r.pool, err = v.open(r.Dev)
	r.OK(err)
	if !r.OnHost() {
		r.warmUp()
	}
	return r
}

// warmUp does the things whose first time may wait for a stalled stream.
func (r *pooled) warmUp() {
	s := r.NewStream()
	b, err := s.Alloc(4*kib, gpumem.WithZeros())
	r.OK(err)
	r.OK(r.View(b, 1, 7).Fill(s, 0))
	r.OK(r.View(b, 0, kib).CopyFrom(s, r.View(b, kib, kib)))
	r.expect(s, b, 0)
	r.Free(b)
	r.OK(s.Close())
}

func (r *pooled) alloc(s *gpumem.Stream, size int) gpumem.Buffer {
	r.Helper()
	b, err := r.pool.Alloc(s, size)
	r.OK(err)
	return b
}

func (r *pooled) filled(s *gpumem.Stream, size int, value byte) gpumem.Buffer {
	r.Helper()
	b := r.alloc(s, size)
	r.OK(b.Fill(s, value))
	return b
}

func (r *pooled) expect(s *gpumem.Stream, b gpumem.Buffer, value byte) {
	r.Helper()
	r.OK(holds(r.Ctx, s, b, value))
}

// holds reports a byte of b that is not value.
func holds(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer, value byte) error {
	got, err := testdev.ReadAll(ctx, s, b)
	if err != nil {
		return err
	}
	if right := bytes.Count(got, []byte{value}); right != len(got) {
		at := slices.IndexFunc(got, func(b byte) bool { return b != value })
		return fmt.Errorf("%d of %d bytes are not %d: byte %d is %d", len(got)-right, len(got), value, at, got[at])
	}
	return nil
}

func (r *pooled) outOfMemory(s *gpumem.Stream, size int) *gpumem.OutOfMemoryError {
	r.Helper()
	_, err := r.pool.Alloc(s, size)
	oom, ok := errors.AsType[*gpumem.OutOfMemoryError](err)
	if !ok {
		r.Fatalf("Alloc(%d) gave %v, want an OutOfMemoryError", size, err)
	}
	return oom
}

func (r *pooled) trimAll() {
	r.Helper()
	_, err := r.pool.Trim(r.Ctx, 0)
	r.OK(err)
	if stats := r.pool.Stats(); stats.Reserved != 0 || stats.InUse != 0 || stats.Allocs != stats.Frees {
		r.Fatalf("with everything freed and trimmed: %v", stats)
	}
}

// checkSegments holds the listing of an idle pool against its counters, and returns the pages that live blocks touch.
func (r *pooled) checkSegments() (livePages int) {
	r.Helper()
	segments, err := r.pool.Segments()
	r.OK(err)
	slices.SortFunc(segments, func(a, b gpumem.Segment) int { return int(a.Ptr - b.Ptr) })
	var total, inUse, blocks int
	var end uintptr
	touched := map[uintptr]bool{}
	for _, s := range segments {
		if s.Ptr < end || s.Size <= 0 || s.Ptr < s.Base {
			r.Fatalf("the segment %+v is empty or overlaps the one before", s)
		}
		end, total = s.Ptr+uintptr(s.Size), total+s.Size
		if s.State == gpumem.SegmentInUse {
			inUse, blocks = inUse+s.Size, blocks+1
			for p := s.Ptr / page; p*page < end; p++ {
				touched[p] = true
			}
		}
	}
	stats := r.pool.Stats()
	if total > stats.Reserved || inUse < stats.InUse || inUse > stats.InUse+255*blocks {
		r.Fatalf("segments have %d bytes, %d in use by %d blocks; the counters say %d and %d", total, inUse, blocks, stats.Reserved, stats.InUse)
	}
	return len(touched)
}
