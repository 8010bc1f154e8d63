package engine

import (
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func (r *rig) graphPool() *GraphPool {
	g := r.dev.NewGraphPool()
	r.Cleanup(func() {
		for _, b := range r.blocksOf(g) {
			r.free(b.Addr)
		}
		r.OK(g.Close())
	})
	return g
}

func (r *rig) blocksOf(g *GraphPool) []Block {
	return r.table.Blocks(func(b *Block) bool { return b.Graphs == g })
}

func (r *rig) graphAlloc(g *GraphPool, handle uintptr, size int) uintptr {
	r.Helper()
	addr, err := g.Alloc(r.pool, handle, size, 512)
	r.OK(err)
	return addr
}

// capture records work as an engine does, and returns its replay.
func (r *rig) capture(g *GraphPool, handle uintptr, work func()) (replay func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r.OK(g.Begin(), r.drv.BeginCapture(driver.Stream(handle)))
	work()
	graph, err := r.drv.EndCapture(driver.Stream(handle))
	r.OK(err, g.End())
	r.Cleanup(func() { r.OK(r.drv.DestroyGraph(graph)) })
	return func() {
		r.OK(r.drv.LaunchGraph(graph, driver.Stream(handle)))
		r.sync(handle)
	}
}

// chain passes a value through temporaries, of which two are live at once, and returns the last.
func (r *rig) chain(g *GraphPool, handle uintptr, size int, value byte) uintptr {
	last := r.graphAlloc(g, handle, size)
	r.fill(handle, last, size, value)
	for range 20 {
		next := r.graphAlloc(g, handle, size)
		r.OK(r.drv.Copy(driver.Stream(handle), next, last, size))
		r.fill(handle, last, size, 0)
		r.free(last)
		last = next
	}
	return last
}

func TestGraphsShareTheirTemporariesAndSurviveSleep(t *testing.T) {
	for _, sizes := range [][]int{{large, large / 2, large / 4}, {large / 4, large / 2, large}} {
		r := newRig(t, gpumem.AllocatorConfig{})
		handle, _ := r.loan()
		g := r.graphPool()
		var replays []func()
		var outputs []uintptr
		for i, size := range sizes {
			output := r.alloc(0, 256)
			outputs, replays = append(outputs, output), append(replays, r.capture(g, handle, func() {
				result := r.chain(g, handle, size, byte(i+1))
				r.OK(r.drv.Copy(driver.Stream(handle), output, result+uintptr(size)-256, 256))
				r.free(result)
			}))
		}
		if parts := r.allocator().Stats().Breakdown; parts.Graphs != 2*large || parts.InUse != 3*256 {
			t.Errorf("graphs of %v have %+v", sizes, parts)
		}
		ordinary := r.alloc(handle, large)
		r.fill(handle, ordinary, large, 9)
		r.OK(r.allocator().Sleep(r.Ctx))
		_, err := g.Alloc(r.pool, handle, 1, 0)
		r.Is(err, gpumem.ErrAsleep)
		r.OK(r.allocator().Wake(r.Ctx))
		for i, replay := range replays {
			replay()
			r.holds(outputs[i], 256, byte(i+1))
		}
		r.holds(ordinary, large, 9)
	}
}

func TestACaptureIsLeftAlone(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Limit: 4 * large, MaxWait: time.Hour})
	capturing, other := r.adopted(), r.adopted()
	loan, _ := r.loan()
	g := r.graphPool()
	before, during := r.alloc(capturing, large), r.alloc(capturing, large)
	r.free(before)
	var result uintptr
	replay := r.capture(g, capturing, func() {
		r.free(during)
		r.wantReuse(other, during, false)
		r.alloc(loan, large)
		result = r.chain(g, capturing, 1000, 5)
		_, err := r.pool.Alloc(other, large, 0)
		r.Is(err, gpumem.ErrOutOfMemory)
		r.Is(r.dev.Drain(), gpumem.ErrCapturing)
		r.Fails(g.Close(), gpumem.ErrBusy)
	})
	r.wantDrains(false)
	replay()
	r.holds(result, 1000, 5)
	r.Fails(g.End(), ErrInvalid)
}

// While a blocking stream captures, CUDA refuses even to say whether the default stream does.
func TestGraphMemoryAsksAboutNoStreamDuringACapture(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	handle, _ := r.loan()
	g := r.graphPool()
	r.capture(g, handle, func() {
		before := r.named.Load()
		r.free(r.chain(g, handle, large, 1))
		if calls := r.named.Load() - before; calls != 0 {
			t.Errorf("%d calls asked about a stream", calls)
		}
	})
}

func TestOrdinaryMemoryIsRefusedToACapturingLoan(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	known, _ := r.loan()
	unknown, _ := r.loan()
	r.free(r.alloc(known, 1))
	for _, handle := range []uintptr{known, unknown} {
		r.capture(r.graphPool(), handle, func() {
			_, err := r.pool.Alloc(handle, 1, 0)
			r.Fails(err, gpumem.ErrCapturing, "graph")
		})
	}
}

func TestRefusalsDoNotBreakACaptureThatWasNotAnnounced(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	handle, _ := r.loan()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r.OK(r.drv.BeginCapture(driver.Stream(handle)))
	for range 200 {
		_, err := r.pool.Alloc(handle, 1, 0)
		r.Is(err, gpumem.ErrCapturing)
		r.Is(r.dev.Sync(handle), gpumem.ErrCapturing)
	}
	r.dev.core.Fences().Settle()
	r.OK(r.drv.DestroyGraph(must.Get(r.drv.EndCapture(driver.Stream(handle)))))
	r.wantDrains(false)
}

func TestADrainIsRefusedDuringTheProgramsOwnCapture(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := must.Get(r.S.Capture(func() error {
		r.Is(r.dev.Drain(), gpumem.ErrCapturing)
		return nil
	}))
	r.OK(g.Close(), r.dev.Drain())
}

func TestGraphMemoryKeepsToItsStream(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	const origin, fork = 0x100, 0x200 // They are never named to the driver.
	g := r.graphPool()
	r.OK(g.Begin())
	plain, shared := r.graphAlloc(g, origin, large), r.graphAlloc(g, origin, large)
	r.OK(r.table.RecordStream(plain, origin), r.table.RecordStream(shared, fork))
	r.free(plain, shared)
	got := []uintptr{r.graphAlloc(g, fork, large), r.graphAlloc(g, origin, large), r.graphAlloc(g, origin, large)}
	if slices.Index(got, plain) != 1 || slices.Contains(got, shared) {
		t.Errorf("after %#x and %#x were freed, got %#x", plain, shared, got)
	}
	r.OK(g.End(), g.Begin())
	if next := r.graphAlloc(g, origin, large); next != shared {
		t.Errorf("the next capture got %#x, not %#x", next, shared)
	}
	r.OK(g.End())
	r.wantDrains(true)
}

func TestAFreeDoesNotWaitBehindACallThatWaitsForTheDevice(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := r.graphPool()
	early, late := r.graphAlloc(g, 0x100, large), r.graphAlloc(g, 0x100, large)
	r.OK(r.table.RecordStream(early, 0x200), r.table.RecordStream(late, 0x200), r.table.Free(early))
	resume, begun := r.stall(r.adopted()), make(chan error, 1)
	go func() { begun <- g.Begin() }()
	for r.drains.Load() == 0 {
		time.Sleep(time.Millisecond)
	}
	r.free(late)
	resume()
	r.OK(<-begun, g.End())
	// The wait did not cover the later free.
	if got := []uintptr{r.graphAlloc(g, 0x100, large), r.graphAlloc(g, 0x100, large)}; got[0] != early || got[1] == late {
		t.Errorf("after %#x and %#x were freed, got %#x", early, late, got)
	}
}

func TestRestoreBringsBackAnEarlierState(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := r.graphPool()
	var addrs []uintptr
	for i := range 12 {
		addrs = append(addrs, must.Get(g.Alloc(r.pool, uintptr(0x100+i%2), 1000*(i+1), 256<<(i%5))))
	}
	r.free(addrs[0], addrs[5], addrs[6])
	saved, counts := r.blocksOf(g), r.dev.Counts()
	r.free(addrs[1:5]...)
	r.graphAlloc(g, 0x100, 2000)
	r.graphAlloc(g, 0x100, large)
	later := r.blocksOf(g)

	for _, spoil := range []func(b *Block){
		func(b *Block) { b.Addr += 8 }, func(b *Block) { b.Size = 4 * large }, func(b *Block) { b.Stream++ },
		func(b *Block) { b.Pool = nil }, func(b *Block) { *b = saved[1] }, func(b *Block) { b.Requested = 0 },
	} {
		bad := slices.Clone(saved)
		spoil(&bad[0])
		if r.Fails(g.Restore(bad), ErrInvalid); !slices.Equal(r.blocksOf(g), later) {
			t.Fatal("a refused restore changed the blocks")
		}
	}
	r.OK(g.Restore(saved))
	if got := r.blocksOf(g); !slices.Equal(got, saved) || r.dev.Counts().Allocated.Current != counts.Allocated.Current {
		t.Fatalf("got %+v\nwant %+v", got, saved)
	}
	for i := range 100 {
		r.graphAlloc(g, uintptr(0x100+i%2), 512)
	}
	blocks := r.blocksOf(g)
	for i, b := range blocks[1:] {
		if blocks[i].Addr+uintptr(blocks[i].Size) > b.Addr {
			t.Fatalf("%+v overlaps %+v", blocks[i], b)
		}
	}
}

func TestRestoreRemembersWhatAnotherStreamUses(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := r.graphPool()
	kept := r.graphAlloc(g, 0x100, large)
	saved := r.blocksOf(g)
	r.OK(r.table.RecordStream(kept, 0x200), g.Restore(saved))
	r.wantDrains(false)

	dropped := r.graphAlloc(g, 0x100, large)
	r.OK(r.table.RecordStream(dropped, 0x200), g.Restore(saved))
	r.wantDrains(true)

	r.free(kept)
	if got := r.graphAlloc(g, 0x100, large); got != dropped {
		t.Errorf("got %#x, not %#x; another stream uses %#x", got, dropped, kept)
	}
}

func TestAClosedGraphPoolReturnsItsMemoryAfterTheLastReplay(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Limit: 3 * large, MaxWait: -1})
	unknown, _ := r.loan()
	g := r.graphPool()
	result, temporary := r.graphAlloc(g, 0x100, large), r.graphAlloc(g, 0x100, 2*large)
	_, err := g.Alloc(r.pool, 0x100, 1, 0)
	r.Fails(err, gpumem.ErrOutOfMemory, "graphs")
	r.free(temporary)
	resume := r.stall(unknown)
	r.fill(unknown, result, 3*large, 4)
	r.OK(g.Close())
	r.Is(g.Begin(), gpumem.ErrClosed)
	_, err = r.pool.Alloc(0, large, 0)
	r.Is(err, gpumem.ErrOutOfMemory)
	resume()
	trimmed := func(want int) {
		t.Helper()
		if must.Get(r.allocator().Trim(r.Ctx, 0)); r.allocator().Stats().Reserved != want {
			t.Errorf("want %d bytes reserved: %v", want, r.allocator().Stats())
		}
	}
	trimmed(large)
	r.holds(result, large, 4)
	r.free(result)
	trimmed(0)
	r.OK(r.pool.Close())
}

func TestAPoolStaysOpenUnderAGraphPool(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := r.graphPool()
	r.free(r.graphAlloc(g, 0x100, 1))
	r.Fails(r.pool.Close(), gpumem.ErrBusy, "graph")
}

func TestALaneOutgrowsItsFirstRegion(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g := r.graphPool()
	first, second := r.graphAlloc(g, 0x100, large), r.graphAlloc(g, 0x100, firstRegion)
	r.fill(0, first, large, 1)
	r.fill(0, second+firstRegion-large, large, 2)
	r.sync(0)
	r.holds(first, large, 1)
	r.holds(second+firstRegion-large, large, 2)
	if got := r.allocator().Stats().Reserved; got != firstRegion+large {
		t.Errorf("%d bytes are reserved", got)
	}
}

func TestAGraphsBlockEndsThePromiseOfItsPool(t *testing.T) {
	for how, take := range map[string]func(r *rig, g *GraphPool, s uintptr, earlier []Block) uintptr{
		"alloc": func(r *rig, g *GraphPool, s uintptr, _ []Block) uintptr { return r.graphAlloc(g, s, mib) },
		"restore": func(r *rig, g *GraphPool, _ uintptr, earlier []Block) uintptr {
			r.OK(g.Restore(earlier))
			return earlier[0].Addr
		},
	} {
		t.Run(how, func(t *testing.T) {
			r := newRig(t, gpumem.AllocatorConfig{})
			g, s, a := r.graphPool(), r.adopted(), r.allocator()
			first := r.graphAlloc(g, s, mib)
			earlier := r.blocksOf(g)
			r.free(first)
			r.OK(a.SetUnchanged(true), a.Sleep(r.Ctx), a.Wake(r.Ctx))
			addr := take(r, g, s, earlier)
			r.fill(s, addr, mib, 7)
			r.sync(s)
			r.OK(a.Sleep(r.Ctx), a.Wake(r.Ctx))
			r.holds(addr, mib, 7)
		})
	}
}
