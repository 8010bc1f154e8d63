package kernels

import (
	"encoding/binary"
	"fmt"
	"math"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

var summable = []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16}

func decode(elem dtype.Type, data []byte) []float32 {
	values := make([]float32, len(data)*8/elem.Bits())
	must.Do(dtype.Decode(values, elem, data))
	return values
}

func encode(elem dtype.Type, values []float32) []byte {
	data := make([]byte, len(values)*elem.Bits()/8)
	must.Do(dtype.Encode(data, elem, values))
	return data
}

// sumOf adds in order, in float32, and rounds once.
func sumOf(elem dtype.Type, parts ...[]byte) []byte {
	sums := decode(elem, parts[0])
	for _, part := range parts[1:] {
		for i, value := range decode(elem, part) {
			sums[i] += value
		}
	}
	result, width := encode(elem, sums), elem.Bits()/8
	for i, sum := range sums {
		if math.IsNaN(float64(sum)) {
			copy(result[i*width:], binary.LittleEndian.AppendUint32(nil, math.MaxInt32)[4-width:])
		}
	}
	return result
}

// noisyParts has NaNs, subnormals and sums that overflow, as random bits do. Each part starts with what those seldom give.
func noisyParts(elem dtype.Type, ranks, size int) (parts [][]byte) {
	inf, negativeZero := float32(math.Inf(1)), float32(math.Copysign(0, -1))
	for rank := range ranks {
		sign, part := float32(1-rank%2*2), testkit.Noise(size, rank)
		copy(part, encode(elem, []float32{1 + float32(rank), negativeZero, sign * 0, sign, inf, sign * inf, 0x1p-24, 0x1p-133}))
		parts = append(parts, part)
	}
	return parts
}

type sumCase struct {
	schedule      schedule
	oneShot       bool
	ranks, blocks int
	skew, count   int // in elements
}

func (c sumCase) test(t *testing.T, elem dtype.Type) {
	t.Run(fmt.Sprintf("%v,%+v", elem, c), func(t *testing.T) {
		width := elem.Bits() / 8
		parts := noisyParts(elem, c.ranks, c.count*width)
		got := onKernelAndTwin(t, func(f *fixture) results {
			m := f.team(c.schedule, c.ranks)
			m.run(m.sum(elem, c.oneShot, m.share("x", c.skew*width, parts...), c.count, c.blocks))
			return m.results()
		})
		want := sumOf(elem, parts...)
		for rank, block := range got["x"] {
			expect(t, fmt.Sprint("rank ", rank), block, want)
			if c.oneShot && c.schedule == inTurn { // The next rank finds this one's result.
				parts[rank] = want
				want = sumOf(elem, parts...)
			}
		}
	})
}

func (m *team) sum(elem dtype.Type, oneShot bool, x Blocks, count, blocks int) step {
	width, blocks := elem.Bits()/8, m.mostBlocks(blocks)
	return func(rank int, b Barrier) Call {
		if oneShot {
			return m.SumOneShot(elem, Grid(count*width, blocks), x, count*width, b)
		}
		first, end := rank*count/m.ranks, (rank+1)*count/m.ranks
		return m.SumTwoShot(elem, Grid(count*width/m.ranks, blocks), x.At(first*width), (end-first)*width, b)
	}
}

func TestSums(t *testing.T) {
	for _, c := range []sumCase{
		{schedule: unguarded, ranks: 1, blocks: 2048, count: 40_000},
		{schedule: unguarded, ranks: 3, blocks: 2, skew: 3, count: 100_001},
		{schedule: unguarded, ranks: 9, blocks: 2048, skew: 1, count: 9001},
		{schedule: together, ranks: 2, blocks: MostBlocks, count: 140_000},
		{schedule: together, ranks: 4, blocks: 1, skew: 2, count: 40_003},
		{schedule: together, ranks: 5, blocks: 3, skew: 1, count: 3},
		{schedule: together, ranks: 8, blocks: MostBlocks, count: 30_000},
		{schedule: together, oneShot: true, ranks: 2, blocks: MostBlocks, count: 70_000},
		{schedule: together, oneShot: true, ranks: 3, blocks: 1, count: 8},
		{schedule: together, oneShot: true, ranks: 7, blocks: 1, count: 4096},
		{schedule: together, oneShot: true, ranks: 8, blocks: MostBlocks, count: 8200},
		{schedule: inTurn, oneShot: true, ranks: 17, blocks: 1, count: 264},
	} {
		for _, elem := range summable {
			c.test(t, elem)
		}
	}
}

// spreadCase has the ranks from first on send a part each. The others launch with no part, as in a broadcast.
type spreadCase struct {
	schedule                 schedule
	ranks, blocks            int
	skew, size, first, parts int
}

func (c spreadCase) test(t *testing.T) {
	t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
		parts := noisyParts(dtype.Float16, c.ranks, c.parts*c.size)
		got := onKernelAndTwin(t, func(f *fixture) results {
			m := f.team(c.schedule, c.ranks)
			x, shape := m.share("x", c.skew, parts...), Grid(c.size, m.mostBlocks(c.blocks))
			m.run(func(rank int, b Barrier) Call {
				switch part := rank - c.first; {
				case c.schedule != together && part == 0: // One kernel sends them all.
					return m.Spread(shape, x, c.size, rank, c.parts, b)
				case c.schedule == together && part >= 0 && part < c.parts:
					return m.Spread(shape, x.At(part*c.size), c.size, rank, 1, b)
				}
				return m.Spread(shape, x, c.size, c.first, 0, b)
			})
			return m.results()
		})
		var want []byte
		for part := range c.parts {
			want = append(want, parts[c.first+part][part*c.size:][:c.size]...)
		}
		for rank, block := range got["x"] {
			expect(t, fmt.Sprint("rank ", rank), block, want)
		}
	})
}

func TestSpread(t *testing.T) {
	for _, c := range []spreadCase{
		{schedule: unguarded, ranks: 4, blocks: 2, skew: 5, size: 40_003, first: 1, parts: 3},
		{schedule: together, ranks: 2, blocks: MostBlocks, size: 600_000, first: 1, parts: 1},
		{schedule: together, ranks: 3, blocks: 1, skew: 15, size: 2, parts: 3},
		{schedule: together, ranks: 8, blocks: MostBlocks, skew: 1, size: 20_001, parts: 8},
	} {
		c.test(t)
	}
}

func TestGridHasAThreadForEachVectorThatFits(t *testing.T) {
	for _, most := range []int{1, 3, MostBlocks} {
		for size := 0; size <= most*BlockBytes+100; size += 31 {
			shape := Grid(size, most)
			blocks, threads := shape.Grid[0], shape.Block[0]
			if blocks > most || threads%warpSize != 0 || threads > mostThreads || blocks*threads*VectorSize < min(max(size, 1), most*BlockBytes) {
				t.Fatalf("%d bytes and at most %d blocks give %d of %d threads", size, most, blocks, threads)
			}
		}
	}
}
