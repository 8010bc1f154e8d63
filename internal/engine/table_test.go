package engine

import (
	"bytes"
	"math"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/invariants"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

func TestBlocksAreAlignedAndApart(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	var blocks []Block
	for alignment := 1; alignment <= maxAlignment; alignment *= 2 {
		for _, size := range []int{1, 256, 3000} {
			addr := must.Get(r.pool.Alloc(0, size, alignment))
			if addr%uintptr(max(alignment, 256)) != 0 {
				t.Errorf("%#x is not aligned to %d", addr, alignment)
			}
			blocks = append(blocks, must.Get(r.table.Find(addr)))
			r.fill(0, addr, size, byte(len(blocks)))
		}
	}
	r.sync(0)
	for i, b := range blocks {
		view := gpumem.Buffer(must.Get(r.table.Buffer(b.Addr)).Handle())
		r.Holds(view, bytes.Repeat([]byte{byte(i + 1)}, b.Requested))
		r.free(b.Addr)
	}
	if used := r.allocator().Stats().InUse; used != 0 {
		t.Errorf("%d bytes are still in use", used)
	}
}

func TestOneAlignmentCostsNoMoreThanItsRounding(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	for size := 1; size < large; size = size*3 + 1 {
		must.Get(r.pool.Alloc(0, size, 512))
	}
	if counts, stats := r.dev.Counts(), r.allocator().Stats(); int64(stats.InUse) != counts.Allocated.Current || stats.Frees != 0 {
		t.Errorf("the blocks have %+v, and the pool %v", counts, stats)
	}
}

func TestAnyAddressFindsItsBlock(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	before := r.alloc(0, 1000)
	check := func(start uintptr) {
		t.Helper()
		for _, offset := range []int{0, 1, 999} {
			view := must.Get(r.table.Buffer(start + uintptr(offset)))
			if must.Get(view.Addr()) != start+uintptr(offset) || view.Len() != 1000-offset || view.IsOwner() {
				t.Errorf("offset %d gives %d bytes at %#x", offset, view.Len(), must.Get(view.Addr()))
			}
		}
		_, err := r.table.Find(start + 1000)
		r.Is(err, ErrUnknownAddress)
	}
	check(before)
	after := r.alloc(0, 1000) // The first search has made the index, which must now keep up.
	check(after)
	view := must.Get(r.table.Buffer(before + 1))
	r.free(before)
	_, err := r.table.Buffer(before + 1)
	r.Is(err, ErrUnknownAddress)
	_, err = view.Addr()
	r.Is(err, gpumem.ErrFreed)
}

func TestBadArgumentsChangeNothing(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Name: "small", Limit: 4 * mib})
	live, freed := r.alloc(0, 1000), r.alloc(0, 1000)
	r.free(freed, 0)
	allocErr := func(handle uintptr, size, alignment int) error {
		addr, err := r.pool.Alloc(handle, size, alignment)
		if addr != 0 {
			t.Errorf("got %#x and %v", addr, err)
		}
		return err
	}
	r.OK(allocErr(0, 0, 0), r.table.RecordStream(0, 0))
	r.Fails(allocErr(0, -1, 0), ErrInvalid, "negative")
	r.Fails(allocErr(0, math.MaxInt, 512), ErrInvalid, "size")
	r.Fails(allocErr(0, 1, 48), ErrInvalid, "48", "power of two")
	r.Fails(allocErr(0, 1, -256), ErrInvalid, "power of two")
	r.Fails(allocErr(0, 1, 2*maxAlignment), ErrInvalid, "2.0 MiB")
	r.Fails(allocErr(2, 1, 0), ErrInvalid, "per-thread")
	r.Fails(allocErr(0x1230, 1, 0), ErrInvalid, "0x1230")
	r.Fails(allocErr(0, large, 0), gpumem.ErrOutOfMemory, `"small"`, "limit")
	r.Fails(r.table.Free(freed), ErrUnknownAddress)
	r.Fails(r.table.Free(live+8), ErrInvalid, "8 bytes into")
	r.Fails(r.table.RecordStream(freed, 0), ErrUnknownAddress)
	r.Fails(r.table.RecordStream(live, 0x1230), ErrInvalid)
	r.Fails(r.dev.Adopt(0x1230, false), ErrInvalid)
	r.Fails(r.dev.Forget(1), ErrInvalid, "default")
	r.Fails(r.pool.Close(), gpumem.ErrBusy, "1 live block")
	if blocks := r.table.Blocks(func(*Block) bool { return true }); len(blocks) != 1 || r.allocator().Stats().InUse != 1024 {
		t.Errorf("the blocks are %+v", blocks)
	}
	r.Fails(r.pool.Revoke(), gpumem.ErrLeak, "1 block of 1000 B")
	r.Fails(allocErr(0, 1, 0), gpumem.ErrClosed)
	if used := r.allocator().Stats().InUse; used != 0 {
		t.Errorf("%d bytes are still in use", used)
	}
}

func TestCountsAndTheirResets(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	must.Get(r.newPool(gpumem.AllocatorConfig{Kind: gpumem.Pinned}).Alloc(0, 100, 0))
	r.alloc(0, 100)
	r.free(r.alloc(0, large))
	peak := int64(r.allocator().Stats().Reserved)
	must.Get(r.allocator().Trim(r.Ctx, 0))
	reserved := int64(r.allocator().Stats().Reserved)
	want := Counts{
		Blocks: Counter{1, 2, 2, 1}, Allocated: Counter{256, large + 256, large + 256, large},
		Requested: Counter{100, large + 100, large + 100, large}, Reserved: Counter{reserved, peak, peak, peak - reserved},
	}
	if got := r.dev.Counts(); got != want || reserved >= peak {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	r.dev.ResetPeaks()
	r.dev.ResetTotals()
	want = Counts{Counter{1, 1, 0, 0}, Counter{256, 256, 0, 0}, Counter{100, 100, 0, 0}, Counter{reserved, reserved, 0, 0}}
	if got := r.dev.Counts(); got != want {
		t.Errorf("after the resets, got %+v", got)
	}
}

func TestOwnedMemoryWaitsForEveryStream(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	unknown, _ := r.loan()
	addr := must.Get(r.pool.Own(core.Handle(must.Get(r.allocator().Alloc(r.S, large))).Buffer()))
	resume := r.stall(unknown)
	r.fill(unknown, addr, large, 1)
	r.free(addr)
	r.wantReuse(r.S.Handle(), addr, false)
	resume()
	r.OK(r.dev.Drain())
	r.wantReuse(r.S.Handle(), addr, true)
}

func TestWarmCallsMakeNoGarbage(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	for _, size := range []int{1000, large} {
		if n := testing.AllocsPerRun(100, func() { must.Do(r.table.Free(must.Get(r.pool.Alloc(0, size, 512)))) }); n > 0 && !standin.Race() && !invariants.Enabled {
			t.Errorf("a block of %d bytes makes %v allocations", size, n)
		}
	}
}
