package hostmap_test

import (
	"context"
	"errors"
	"io"
	"math"
	"reflect"
	"sync"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestTranslation(t *testing.T) {
	everyPath(t, func(r *rig) {
		for _, size := range []int{1, 40, 1024, 60000, 65537, 2<<20 + 1} {
			b := r.alloc(size)
			device, host := r.ptr(b), uintptr(unsafe.Pointer(&must.Get(b.Bytes())[0]))
			if (device|host)%256 != 0 {
				r.Errorf("%#x or %#x is not aligned", device, host)
			}
			for _, offset := range []int{0, size / 8, size - 1} {
				want := hostmap.Location{Block: b, Offset: offset, Host: host + uintptr(offset), Device: device + uintptr(offset)}
				if byDevice, byHost := must.Get(r.a.LocateDevice(want.Device)), must.Get(r.a.LocateHost(want.Host)); !reflect.DeepEqual(byDevice, want) || !reflect.DeepEqual(byHost, want) {
					r.Errorf("got %+v and %+v, want %+v", byDevice, byHost, want)
				}
			}
			is(r, second(r.a.LocateDevice(device+uintptr(size))), hostmap.ErrForeign)
			is(r, second(r.a.LocateHost(host+uintptr(size))), hostmap.ErrForeign)
			if host != device {
				is(r, second(r.a.LocateDevice(host)), hostmap.ErrForeign)
			}
		}
		freed := r.alloc(100)
		ptr := r.ptr(freed)
		must.Pass(r, freed.Free())
		for _, addr := range []uintptr{0, 0xDEADBEEF, math.MaxUint, ptr} {
			is(r, second(r.a.LocateDevice(addr)), hostmap.ErrForeign)
		}
	})
}

func TestSmallBlocksSharePagesAndSpaceIsReused(t *testing.T) {
	everyPath(t, func(r *rig) {
		contents := map[*hostmap.Block][]byte{}
		low, high := uintptr(math.MaxUint), uintptr(0)
		for size := 64; size <= 640; size += 64 {
			b := r.alloc(size)
			contents[b] = noise(size)
			r.put(b, 0, contents[b])
			low, high = min(low, r.ptr(b)), max(high, r.ptr(b))
		}
		if stats := r.a.Stats(); high-low > 8<<10 || stats.InUse != 3520 || stats.Allocs != 10 {
			r.Errorf("ten small blocks span %d bytes: %v", high-low, stats)
		}
		for b, want := range contents {
			r.deviceHas(b, want)
			must.Pass(r, b.Free())
		}
		for range 100 {
			must.Pass(r, roundTrip(r.ctx, r.a, r.s, 100<<10))
		}
		reserved := r.a.Stats().PeakReserved
		if released := must.Get(r.a.Trim(r.ctx, 0)); reserved > 2<<20 || released != reserved {
			r.Errorf("%d bytes were reserved, and %d released", reserved, released)
		}
		must.Pass(r, roundTrip(r.ctx, r.a, r.s, 100))
	})
}

func TestReuseWaitsForWorkToFinish(t *testing.T) {
	everyPath(t, func(r *rig) {
		const size = 1 << 20
		r.cfg.Limit = 2 * size
		r = newRig(r.T, r.dev, r.cfg)
		must.Pass(r, r.alloc(2*size).Free())
		b := r.alloc(size)
		resume := testdev.Stall(r, r.s)
		ptr := r.ptr(b)
		must.Pass(r, b.Free())
		if r.ptr(r.alloc(size)) == ptr {
			r.Error("memory was reused under queued work")
		}
		resume()
		if r.ptr(r.alloc(size)) != ptr {
			r.Error("memory was not reused after its work")
		}
		is(r, second(r.a.Alloc(size)), gpumem.ErrOutOfMemory)
		if failures := r.a.Stats().Failures; failures != 1 {
			r.Errorf("%d failures were counted", failures)
		}
	})
}

func TestBufferCannotUndoTheMapping(t *testing.T) {
	everyPath(t, func(r *rig) {
		b, data := r.alloc(1000), noise(1000)
		is(r, b.Buffer().Free(), gpumem.ErrNotOwner)
		is(r, second(b.Buffer().Resize(r.s, 10)), gpumem.ErrNotOwner)
		kept := must.Get(b.Buffer().Retain())
		is(r, second(kept.Resize(r.s, 1<<20)), gpumem.ErrNotOwner)
		kept = must.Get(kept.Resize(r.s, 10))
		r.put(b, 0, data)
		r.deviceHas(b, data)

		ptr := r.ptr(b)
		must.Pass(r, b.Free())
		must.Pass(r, r.s.Sync(r.ctx))
		if r.ptr(r.alloc(1000)) == ptr {
			r.Error("retained memory was reused")
		}
		must.Pass(r, kept.Free())
	})
}

func TestBadInput(t *testing.T) {
	everyPath(t, func(r *rig) {
		b, data := r.alloc(100), noise(100)
		r.put(b, 0, data)
		for _, c := range []struct {
			offset, size int
			want         string
		}{{1, 100, "past the end"}, {101, 0, "past the end"}, {math.MaxInt, 2, "past the end"}, {-1, 1, "negative"}} {
			says(r, second(b.WriteAt(make([]byte, c.size), int64(c.offset))), c.want)
			says(r, r.a.Flush(r.ctx, b.All(), b.Range(c.offset, c.size)), c.want)
			says(r, r.a.Fetch(r.ctx, r.s, b.Range(c.offset, c.size)), c.want)
		}
		r.hostHas(b, data)
		says(r, r.a.Flush(r.ctx, b.All(), b.Range(0, -1)), "range 1: the size -1 is negative")
		says(r, r.a.Flush(r.ctx, hostmap.Range{}), "the block is nil")
		says(r, r.a.Flush(nil), "context is nil") //nolint:staticcheck // That is the mistake under test.
		says(r, r.a.Fetch(r.ctx, nil, b.All()), "the stream is nil")
		says(r, r.a.Fetch(r.ctx, testdev.NewStream(r, testdev.Open(r)), b.All()), "another device")
		is(r, r.a.Flush(r.ctx, newRig(r.T, r.dev, r.cfg).alloc(1).All()), hostmap.ErrForeign)
		says(r, second(r.a.Alloc(-1)), "negative")
		is(r, second(r.a.Alloc(32<<40)), gpumem.ErrOutOfMemory)

		says(r, second(b.ReadAt(data, -1)), "negative")
		for offset, want := range map[int64]int{90: 10, 100: 0, math.MaxInt64: 0} {
			if n, err := b.ReadAt(make([]byte, 20), offset); n != want || !errors.Is(err, io.EOF) {
				r.Errorf("a read at %d gave %d, %v", offset, n, err)
			}
		}

		must.Pass(r, b.Free())
		for _, err := range uses(r, b) {
			is(r, err, gpumem.ErrFreed)
		}
	})
}

func uses(r *rig, b *hostmap.Block) []error {
	return []error{
		second(b.Bytes()), second(b.WriteAt([]byte{1}, 0)), second(b.ReadAt([]byte{1}, 0)), second(b.Buffer().Ptr(r.s)),
		r.a.Flush(r.ctx, b.All()), r.a.Fetch(r.ctx, r.s, b.All()), b.Free(),
	}
}

func TestNilAndZeroValues(t *testing.T) {
	ctx := context.Background()
	for _, a := range []*hostmap.Allocator{nil, {}} {
		for _, err := range []error{second(a.Alloc(1)), a.Flush(ctx), a.Fetch(ctx, nil), second(a.LocateHost(1)), second(a.Trim(ctx, 0))} {
			says(t, err, "the allocator is nil")
		}
		if a.Close() != nil || a.Stats().InUse != 0 || a.Reason() != "" {
			t.Error("no allocator is not empty")
		}
	}
	for _, b := range []*hostmap.Block{nil, {}} {
		says(t, second(b.WriteAt(nil, 0)), "the block is nil")
		if b.Free() != nil || b.Len() != 0 || b.Buffer().Len() != 0 {
			t.Error("no block is not empty")
		}
	}
	says(t, second(hostmap.New(ctx, nil, hostmap.Config{})), "the device is nil")
	says(t, second(hostmap.Nearest(nil)), "the device is nil")
	says(t, second(hostmap.New(ctx, testdev.Open(t), hostmap.Config{Path: 9})), "Path(9) is not a path")
	says(t, second(hostmap.New(ctx, testdev.Open(t), hostmap.Config{Limit: -1})), "negative")
}

func TestEmptyBlockHasNoAddress(t *testing.T) {
	everyPath(t, func(r *rig) {
		empty, next := r.alloc(0), r.alloc(1)
		r.put(empty, 0, nil)
		must.Pass(r, r.a.Fetch(r.ctx, r.s, empty.All()))
		says(r, second(empty.WriteAt([]byte{1}, 0)), "past the end")
		if r.ptr(empty) != 0 {
			r.Error("an empty block has an address")
		}
		must.Pass(r, empty.Free())
		if must.Get(r.a.LocateDevice(r.ptr(next))).Block != next {
			r.Error("the next block went with the empty one")
		}
	})
}

func TestCloseUnderWriters(t *testing.T) {
	everyPath(t, func(r *rig) {
		b := r.alloc(1 << 20)
		var started, ended sync.WaitGroup
		started.Add(1)
		ended.Go(func() {
			data, err := make([]byte, b.Len()), error(nil)
			for started.Done(); err == nil; {
				err = errors.Join(second(b.WriteAt(data, 0)), r.a.Flush(r.ctx, b.All()))
			}
			is(r, err, gpumem.ErrClosed)
		})
		started.Wait()
		is(r, r.a.Close(), gpumem.ErrLeak)
		ended.Wait()
		for _, err := range append(uses(r, b), second(r.a.Alloc(1)), second(r.a.LocateHost(1))) {
			is(r, err, gpumem.ErrClosed)
		}
		must.Pass(r, r.a.Close())
	})
}

func TestHoldPutsOffClosing(t *testing.T) {
	everyPath(t, func(r *rig) {
		b := r.alloc(100)
		release := must.Get(b.Buffer().Hold())
		is(r, r.a.Close(), gpumem.ErrBusy)
		is(r, r.dev.Close(), gpumem.ErrBusy)
		must.Pass(r, roundTrip(r.ctx, r.a, r.s, 100))
		release()
		is(r, r.dev.Close(), gpumem.ErrLeak)
		is(r, second(b.WriteAt([]byte{1}, 0)), gpumem.ErrClosed)
	})
}
