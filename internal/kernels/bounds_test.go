package kernels

import (
	"fmt"
	"os"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// These tests are what the bundle's "run sanitize" gives to compute-sanitizer. Each range ends where its allocation
// does and follows bytes that were never written, so a kernel that strays by one byte is seen. The tool may run one
// kernel at a time, so none waits for another.

// after returns size bytes that start skew bytes into an allocation.
func (f *fixture) after(skew, size int) uintptr { return f.exact(skew+size) + uintptr(skew) }

func (f *fixture) copyBatch(ranges ...Range) {
	copy(Table(f.staging, len(ranges)), ranges)
	f.call(copyCall(f.place(driver.GPU, driver.Bytes(f.staging, len(ranges)*RangeSize)), len(ranges)))
}

func TestBoundsOfCopyBatch(t *testing.T) {
	data := testkit.Noise(MaxRange, 0)
	onKernelAndTwin(t, func(f *fixture) results {
		var ranges []Range // 99 of them, so the last block is not full
		for _, size := range []int{1, 2, 3, 15, 16, 17, 33, 511, 2049, MaxRange - 1, MaxRange} {
			// Each width of copy, with and without a head.
			for _, skew := range [][2]int{{0, 0}, {5, 5}, {0, 8}, {11, 3}, {4, 0}, {1, 13}, {0, 2}, {15, 1}, {7, 0}} {
				ranges = append(ranges, Range{f.after(skew[0], size), f.put(f.after(skew[1], size), data[:size]), size})
			}
		}
		f.copyBatch(ranges...)
		for _, r := range ranges {
			expect(t, fmt.Sprintf("%v: %+x", f, r), f.get(r.Dst, r.Size), data[:r.Size])
		}
		return nil
	})
}

func TestBoundsOfSums(t *testing.T) {
	for _, c := range []sumCase{
		{ranks: 2, blocks: 1, count: 1},
		{ranks: 2, blocks: 1, skew: 1, count: 5},
		{ranks: 5, blocks: 1, skew: 3, count: 47},
		{ranks: 2, blocks: 2, skew: 1, count: 33_001},
		{ranks: 2, blocks: 1, count: 8, oneShot: true},
		{ranks: 3, blocks: MostBlocks, count: 2056, oneShot: true},
	} {
		c.schedule = inTurn
		for _, elem := range summable {
			c.test(t, elem)
		}
	}
}

func TestBoundsOfSpread(t *testing.T) {
	for _, c := range []spreadCase{{size: 1}, {skew: 5, size: 15}, {skew: 15, size: 45}, {size: 32}, {skew: 3, size: 33_001}} {
		c.schedule, c.ranks, c.blocks, c.first, c.parts = inTurn, 3, 2, 1, 2
		c.test(t)
	}
}

// With 3 tokens a block goes round its loop and reuses shared memory. With 1, a block and a rank have none.
func TestBoundsOfNorm(t *testing.T) {
	for i, c := range normKinds(inTurn) {
		for j, hidden := range []int{264, 8200} {
			if c.hidden = hidden; c.out == dtype.Float4E2M1 {
				c.hidden += NormLanes
			}
			c.ranks, c.tokens, c.blocks, c.residual, c.bias = 2, 1, 2, residualUses[(i+i/4+j)%len(residualUses)], i%3 != j
			if (i/2+j)%2 == 0 {
				c.tokens, c.blocks = 3, 1
			}
			c.test(t)
		}
	}
	// The last token's scales end the last tile.
	normCase{elem: dtype.Float16, out: dtype.Float4E2M1, schedule: inTurn, hidden: 16, tokens: 128, ranks: 3, blocks: MostBlocks}.test(t)
}

// The first warp takes two turns at so many peers.
func TestBoundsOfBarrier(t *testing.T) {
	onKernelAndTwin(t, func(f *fixture) results {
		m := f.team(inTurn, warpSize+2)
		x := m.someInput()
		for _, rank := range []int{0, m.ranks - 1} {
			m.takeTurn(rank, m.meet)
			m.takeTurn(rank, m.sum(dtype.BFloat16, true, x, 8, 1))
		}
		return m.results()
	})
}

// Rank 1 has another digest, and rank 2 never comes.
func TestBoundsOfFailure(t *testing.T) {
	forKernels(t, allGuarded, inTurn, 3, func(m *team, kernel step, before results) {
		areas, b := m.blankAreas(), m.barrierOf(0)
		areas.enter(0, 1, 1, someDigest+1)
		m.put(m.areas, areas.bytes())
		b.Report = m.place(driver.GPU, make([]byte, wordSize))
		m.call(kernel(0, b))
		expect(m.t, fmt.Sprintf("%v: the report", m.fixture), m.get(b.Report, wordSize), []byte{1, 0, 0, 0})
		m.expectUnchanged(before)
	})
}

// The last Await has no Post, and ends by the alarm.
func TestBoundsOfSignals(t *testing.T) {
	forRows(t, inTurn, 3, func(m *team, posted, awaited Counters) {
		m.call(m.TrapIfSet(posted.Tally))
		for range 2 {
			m.call(m.Post(posted))
			m.call(m.Await(awaited, m.alarm))
		}
		m.call(m.Await(awaited, m.alarm))
	})
}

// The planted mistakes prove that the sanitizer sees into this program. Both stay inside the driver's rounding.
func plant(t *testing.T, mistake func(*fixture)) {
	if os.Getenv("GPUMEM_TEST_PLANT") == "" {
		t.Skip("a control for compute-sanitizer")
	}
	onKernelAndTwin(t, func(f *fixture) results {
		if f.api != nil {
			mistake(f)
		}
		return nil
	})
}

func TestPlantedOverrun(t *testing.T) {
	plant(t, func(f *fixture) { f.copyBatch(Range{f.exact(33), f.place(driver.GPU, make([]byte, 34)), 34}) })
}

func TestPlantedReadOfUnwrittenBytes(t *testing.T) {
	plant(t, func(f *fixture) { f.copyBatch(Range{f.exact(33), f.exact(33), 33}) })
}
