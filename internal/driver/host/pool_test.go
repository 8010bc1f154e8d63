package host

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestPoolWaitsForTheFree(t *testing.T) {
	d, s := open(t, Config{})
	p, other := must.Get(d.NewPool()), must.Get(d.NewStream(0))
	addr := must.Get(d.PoolAlloc(p, s, pageSize))
	resume := stall(t, d, s)
	must.Do(d.PoolFree(p, s, addr))
	must.Do(d.TrimPool(p, 0))
	if must.Get(d.PoolAlloc(p, other, pageSize)) == addr {
		t.Error("another stream got the block before its free had run")
	}
	resume()
	must.Do(drain(t, d, s))
	if must.Get(d.PoolAlloc(p, other, pageSize)) != addr {
		t.Error("another stream did not get the block after its free had run")
	}
}

func TestDestroyPoolWithAFreeQueued(t *testing.T) {
	d, s := open(t, Config{})
	p, resume := must.Get(d.NewPool()), stall(t, d, s)
	addr := must.Get(d.PoolAlloc(p, s, 64))
	must.Do(d.Fill(s, addr, 1, 1, 64))
	must.Do(d.PoolFree(p, s, addr))
	must.Do(d.DestroyPool(p))
	resume()
	must.Do(drain(t, d, s))
	if held := d.Info().Memory - must.Get(d.Available()); held != 0 {
		t.Errorf("the destroyed pool holds %d bytes", held)
	}
}

func TestPoolTradesInSmallSegments(t *testing.T) {
	d, s := open(t, Config{})
	p := must.Get(d.NewPool())
	for pages := 1; pages <= 50; pages++ {
		must.Do(d.PoolFree(p, s, must.Get(d.PoolAlloc(p, s, pages*pageSize))))
	}
	if peak := must.Get(d.PoolUsage(p)).PeakReserved; peak != 50*pageSize {
		t.Errorf("ever larger blocks reserved %d pages, want 50", peak/pageSize)
	}
}

func TestPoolChurn(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows charges for sparse memory")
	}
	d, stalled := open(t, Config{Capacity: bytesize.TiB})
	p, streams := must.Get(d.NewPool()), []driver.Stream{stalled, must.Get(d.NewStream(0))}
	resume, random := stall(t, d, stalled), rand.New(rand.NewPCG(1, 2))
	var live [200]uintptr
	peakUsed := 0
	for step := range 50_000 {
		slot := random.IntN(len(live))
		s := streams[slot%2]
		if live[slot] != 0 {
			must.Do(d.PoolFree(p, s, live[slot]))
		}
		size := 1 + random.IntN(2*bytesize.GiB>>random.IntN(12))
		live[slot] = must.Get(d.PoolAlloc(p, s, size))
		block := extent{live[slot], size}
		if last := d.regions.overlapping(block); last.extent != block || !last.parent.holds(block) {
			t.Fatalf("step %d: the block of %v overlaps %v, or leaves its segment", step, block, last.extent)
		}
		if before := d.regions.at(block.addr - 1); before != nil && before.overlaps(block) {
			t.Fatalf("step %d: the block of %v overlaps %v", step, block, before.extent)
		}
		peakUsed = max(peakUsed, must.Get(d.PoolUsage(p)).Used)
	}
	for slot, addr := range live {
		must.Do(d.PoolFree(p, streams[slot%2], addr))
	}
	resume()
	must.Do(drain(t, d, stalled))
	must.Do(d.TrimPool(p, 0))
	usage := must.Get(d.PoolUsage(p))
	t.Logf("peak reserved is %.2f times peak used", float64(usage.PeakReserved)/float64(peakUsed))
	if usage.Used != 0 || usage.Reserved != 0 || usage.PeakReserved > 2*peakUsed {
		t.Errorf("with at most %d bytes used, the final usage is %+v", peakUsed, usage)
	}
}
