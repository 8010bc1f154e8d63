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

// rig is a device with one allocator. The test fails if anything is left at its end.
type rig struct {
	*testing.T
	ctx  context.Context //nolint:containedctx // It bounds every wait of the test.
	dev  *gpumem.Device
	drv  *faulty.Device
	pool *gpumem.Allocator
}

func each(t *testing.T, list []variant, test func(*rig)) {
	t.Helper()
	for _, v := range list {
		t.Run(v.name, func(t *testing.T) { test(newRig(t, v)) })
	}
}

func newRig(t *testing.T, v variant) *rig { return openRig(t, v, "", testdev.Options{}) }

func openRig(t *testing.T, v variant, name string, opts testdev.Options) *rig {
	t.Helper()
	if v.name == paged.name || v.PageSize != 0 {
		testdev.NeedLinux(t, "pools of pages")
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx}
	var err error
	r.dev, r.drv, err = testdev.OpenWith(name, opts, v.prepare)
	r.ok(err)
	t.Cleanup(func() {
		// A test that has failed has not freed its buffers.
		if err := r.dev.Close(); err != nil && !t.Failed() {
			t.Error(err)
		}
		if left := r.drv.Outstanding(); len(left) > 0 {
			t.Errorf("left behind: %q", left)
		}
	})
	r.pool, err = v.open(r.dev)
	r.ok(err)
	if r.onGPU() {
		r.warmUp()
	}
	return r
}

func (r *rig) onGPU() bool { return r.dev.Info().Backend != "host" }

// warmUp does the things whose first time may wait for a stalled stream.
func (r *rig) warmUp() {
	s := r.stream()
	b, err := s.Alloc(4*kib, gpumem.WithZeros())
	r.ok(err)
	r.ok(r.view(b, 1, 7).Fill(s, 0))
	r.ok(r.view(b, 0, kib).CopyFrom(s, r.view(b, kib, kib)))
	r.expect(s, b, 0)
	r.free(b)
	r.ok(s.Close())
}

func (r *rig) ok(err error) {
	if err != nil {
		r.Helper()
		r.Fatal(err)
	}
}

func (r *rig) is(err, want error) {
	if !errors.Is(err, want) {
		r.Helper()
		r.Fatalf("got %v, want %v", err, want)
	}
}

func (r *rig) stream() *gpumem.Stream { return testdev.NewStream(r, r.dev) }

// stall ends by itself in the end, so that a call which wrongly waits for it fails the test instead of hanging it.
func (r *rig) stall(s *gpumem.Stream) (resume func()) {
	resume = testdev.Stall(r, s)
	timer := time.AfterFunc(patience, resume)
	r.Cleanup(func() {
		if !timer.Stop() {
			r.Error("something waited for a stalled stream")
		}
	})
	return resume
}

func (r *rig) sync(streams ...*gpumem.Stream) {
	r.Helper()
	for _, s := range streams {
		r.ok(s.Sync(r.ctx))
	}
}

func (r *rig) alloc(s *gpumem.Stream, size int) gpumem.Buffer {
	r.Helper()
	b, err := r.pool.Alloc(s, size)
	r.ok(err)
	return b
}

func (r *rig) filled(s *gpumem.Stream, size int, value byte) gpumem.Buffer {
	r.Helper()
	b := r.alloc(s, size)
	r.ok(b.Fill(s, value))
	return b
}

func (r *rig) view(b gpumem.Buffer, offset, size int) gpumem.Buffer {
	r.Helper()
	view, err := b.Slice(offset, size)
	r.ok(err)
	return view
}

func (r *rig) free(buffers ...gpumem.Buffer) {
	r.Helper()
	for _, b := range buffers {
		r.ok(b.Free())
	}
}

// addr is Ptr without noting a use.
func (r *rig) addr(b gpumem.Buffer) uintptr {
	r.Helper()
	addr, err := core.Handle(b).Buffer().Addr()
	r.ok(err)
	return addr
}

func (r *rig) expect(s *gpumem.Stream, b gpumem.Buffer, value byte) {
	r.Helper()
	r.ok(holds(r.ctx, s, b, value))
}

// holds reports a byte of b that is not value.
func holds(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer, value byte) error {
	got := make([]byte, b.Len())
	if _, err := b.ReaderAt(ctx, s).ReadAt(got, 0); err != nil {
		return err
	}
	if right := bytes.Count(got, []byte{value}); right != len(got) {
		at := slices.IndexFunc(got, func(b byte) bool { return b != value })
		return fmt.Errorf("%d of %d bytes are not %d: byte %d is %d", len(got)-right, len(got), value, at, got[at])
	}
	return nil
}

func (r *rig) outOfMemory(s *gpumem.Stream, size int) *gpumem.OutOfMemoryError {
	r.Helper()
	_, err := r.pool.Alloc(s, size)
	oom, ok := errors.AsType[*gpumem.OutOfMemoryError](err)
	if !ok {
		r.Fatalf("Alloc(%d) gave %v, want an OutOfMemoryError", size, err)
	}
	return oom
}

func (r *rig) trimAll() {
	r.Helper()
	_, err := r.pool.Trim(r.ctx, 0)
	r.ok(err)
	if stats := r.pool.Stats(); stats.Reserved != 0 || stats.InUse != 0 || stats.Allocs != stats.Frees {
		r.Fatalf("with everything freed and trimmed: %v", stats)
	}
}

// checkSegments holds the listing of an idle pool against its counters, and returns the pages that live blocks touch.
func (r *rig) checkSegments() (livePages int) {
	r.Helper()
	segments, err := r.pool.Segments()
	r.ok(err)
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
