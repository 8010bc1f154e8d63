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
	everyPath(t, func(r *mapper) {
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
			r.Is(second(r.a.LocateDevice(device+uintptr(size))), hostmap.ErrForeign)
			r.Is(second(r.a.LocateHost(host+uintptr(size))), hostmap.ErrForeign)
			if host != device {
				r.Is(second(r.a.LocateDevice(host)), hostmap.ErrForeign)
			}
		}
		freed := r.alloc(100)
		ptr := r.ptr(freed)
		r.OK(freed.Free())
		for _, addr := range []uintptr{0, 0xDEADBEEF, math.MaxUint, ptr} {
			r.Is(second(r.a.LocateDevice(addr)), hostmap.ErrForeign)
		}
	})
}

func TestSmallBlocksSharePagesAndSpaceIsReused(t *testing.T) {
	everyPath(t, func(r *mapper) {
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
			r.OK(b.Free())
		}
		for range 100 {
			r.OK(roundTrip(r.Ctx, r.a, r.S, 100<<10))
		}
		reserved := r.a.Stats().PeakReserved
		if released := must.Get(r.a.Trim(r.Ctx, 0)); reserved > 2<<20 || released != reserved {
			r.Errorf("%d bytes were reserved, and %d released", reserved, released)
		}
		r.OK(roundTrip(r.Ctx, r.a, r.S, 100))
	})
}

func TestReuseWaitsForWorkToFinish(t *testing.T) {
	everyPath(t, func(r *mapper) {
		const size = 1 << 20
		r.cfg.Limit = 2 * size
		r = newMapper(r.TB, r.Dev, r.cfg)
		r.OK(r.alloc(2 * size).Free())
		b := r.alloc(size)
		resume := testdev.Stall(r, r.S)
		ptr := r.ptr(b)
		r.OK(b.Free())
		if r.ptr(r.alloc(size)) == ptr {
			r.Error("memory was reused under queued work")
		}
		resume()
		if r.ptr(r.alloc(size)) != ptr {
			r.Error("memory was not reused after its work")
		}
		r.Is(second(r.a.Alloc(size)), gpumem.ErrOutOfMemory)
		if failures := r.a.Stats().Failures; failures != 1 {
			r.Errorf("%d failures were counted", failures)
		}
	})
}

func TestBufferCannotUndoTheMapping(t *testing.T) {
	everyPath(t, func(r *mapper) {
		b, data := r.alloc(1000), noise(1000)
		r.Is(b.Buffer().Free(), gpumem.ErrNotOwner)
		r.Is(second(b.Buffer().Resize(r.S, 10)), gpumem.ErrNotOwner)
		kept := must.Get(b.Buffer().Retain())
		r.Is(second(kept.Resize(r.S, 1<<20)), gpumem.ErrNotOwner)
		kept = must.Get(kept.Resize(r.S, 10))
		r.put(b, 0, data)
		r.deviceHas(b, data)

		ptr := r.ptr(b)
		r.OK(b.Free())
		r.OK(r.S.Sync(r.Ctx))
		if r.ptr(r.alloc(1000)) == ptr {
			r.Error("retained memory was reused")
		}
		r.OK(kept.Free())
	})
}

func TestBadInput(t *testing.T) {
	everyPath(t, func(r *mapper) {
		b, data := r.alloc(100), noise(100)
		r.put(b, 0, data)
		for _, c := range []struct {
			offset, size int
			want         string
		}{{1, 100, "past the end"}, {101, 0, "past the end"}, {math.MaxInt, 2, "past the end"}, {-1, 1, "negative"}} {
			r.Fails(second(b.WriteAt(make([]byte, c.size), int64(c.offset))), nil, c.want)
			r.Fails(r.a.Flush(r.Ctx, b.All(), b.Range(c.offset, c.size)), nil, c.want)
			r.Fails(r.a.Fetch(r.Ctx, r.S, b.Range(c.offset, c.size)), nil, c.want)
		}
		r.hostHas(b, data)
		r.Fails(r.a.Flush(r.Ctx, b.All(), b.Range(0, -1)), nil, "range 1: the size -1 is negative")
		r.Fails(r.a.Flush(r.Ctx, hostmap.Range{}), nil, "the block is nil")
		r.Fails(r.a.Flush(nil), nil, "context is nil") //nolint:staticcheck // That is the mistake under test.
		r.Fails(r.a.Fetch(r.Ctx, nil, b.All()), nil, "the stream is nil")
		r.Fails(r.a.Fetch(r.Ctx, testdev.NewStream(r, testdev.Open(r)), b.All()), nil, "another device")
		r.Is(r.a.Flush(r.Ctx, newMapper(r.TB, r.Dev, r.cfg).alloc(1).All()), hostmap.ErrForeign)
		r.Fails(second(r.a.Alloc(-1)), nil, "negative")
		r.Is(second(r.a.Alloc(32<<40)), gpumem.ErrOutOfMemory)

		r.Fails(second(b.ReadAt(data, -1)), nil, "negative")
		for offset, want := range map[int64]int{90: 10, 100: 0, math.MaxInt64: 0} {
			if n, err := b.ReadAt(make([]byte, 20), offset); n != want || !errors.Is(err, io.EOF) {
				r.Errorf("a read at %d gave %d, %v", offset, n, err)
			}
		}

		r.OK(b.Free())
		for _, err := range uses(r, b) {
			r.Is(err, gpumem.ErrFreed)
		}
	})
}

func uses(r *mapper, b *hostmap.Block) []error {
	return []error{
		second(b.Bytes()), second(b.WriteAt([]byte{1}, 0)), second(b.ReadAt([]byte{1}, 0)), second(b.Buffer().Ptr(r.S)),
		r.a.Flush(r.Ctx, b.All()), r.a.Fetch(r.Ctx, r.S, b.All()), b.Free(),
	}
}

func TestNilAndZeroValues(t *testing.T) {
	ctx := context.Background()
	for _, a := range []*hostmap.Allocator{nil, {}} {
		for _, err := range []error{second(a.Alloc(1)), a.Flush(ctx), a.Fetch(ctx, nil), second(a.LocateHost(1)), second(a.Trim(ctx, 0))} {
			must.Fail(t, err, nil, "the allocator is nil")
		}
		if a.Close() != nil || a.Stats().InUse != 0 || a.Reason() != "" {
			t.Error("no allocator is not empty")
		}
	}
	for _, b := range []*hostmap.Block{nil, {}} {
		must.Fail(t, second(b.WriteAt(nil, 0)), nil, "the block is nil")
		if b.Free() != nil || b.Len() != 0 || b.Buffer().Len() != 0 {
			t.Error("no block is not empty")
		}
	}
	must.Fail(t, second(hostmap.New(ctx, nil, hostmap.Config{})), nil, "the device is nil")
	must.Fail(t, second(hostmap.Nearest(nil)), nil, "the device is nil")
	must.Fail(t, second(hostmap.New(ctx, testdev.Open(t), hostmap.Config{Path: 9})), nil, "Path(9) is not a path")
	must.Fail(t, second(hostmap.New(ctx, testdev.Open(t), hostmap.Config{Limit: -1})), nil, "negative")
}

func TestEmptyBlockHasNoAddress(t *testing.T) {
	everyPath(t, func(r *mapper) {
		empty, next := r.alloc(0), r.alloc(1)
		r.put(empty, 0, nil)
		r.OK(r.a.Fetch(r.Ctx, r.S, empty.All()))
		r.Fails(second(empty.WriteAt([]byte{1}, 0)), nil, "past the end")
		if r.ptr(empty) != 0 {
			r.Error("an empty block has an address")
		}
		r.OK(empty.Free())
		if must.Get(r.a.LocateDevice(r.ptr(next))).Block != next {
			r.Error("the next block went with the empty one")
		}
	})
}

func TestCloseUnderWriters(t *testing.T) {
	everyPath(t, func(r *mapper) {
		b := r.alloc(1 << 20)
		var started, ended sync.WaitGroup
		started.Add(1)
		ended.Go(func() {
			data, err := make([]byte, b.Len()), error(nil)
			for started.Done(); err == nil; {
				err = errors.Join(second(b.WriteAt(data, 0)), r.a.Flush(r.Ctx, b.All()))
			}
			r.Is(err, gpumem.ErrClosed)
		})
		started.Wait()
		r.Is(r.a.Close(), gpumem.ErrLeak)
		ended.Wait()
		for _, err := range append(uses(r, b), second(r.a.Alloc(1)), second(r.a.LocateHost(1))) {
			r.Is(err, gpumem.ErrClosed)
		}
		r.OK(r.a.Close())
	})
}

func TestHoldPutsOffClosing(t *testing.T) {
	everyPath(t, func(r *mapper) {
		b := r.alloc(100)
		release := must.Get(b.Buffer().Hold())
		r.Is(r.a.Close(), gpumem.ErrBusy)
		r.Is(r.Dev.Close(), gpumem.ErrBusy)
		r.OK(roundTrip(r.Ctx, r.a, r.S, 100))
		release()
		r.Is(r.Dev.Close(), gpumem.ErrLeak)
		r.Is(second(b.WriteAt([]byte{1}, 0)), gpumem.ErrClosed)
	})
}
