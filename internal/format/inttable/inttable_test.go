package inttable

import (
	"math"
	"math/rand/v2"
	"testing"
)

func TestEveryWidthReadsBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for width := range 65 {
		var table Table
		var want [][]uint64
		for range 2*chunkRows + 7 {
			n := random.Uint64() >> (64 - width)
			row := []uint64{n, math.MaxUint64 - n, 0x7f00<<32 + n*1000, n % mostPalette * n % 3 << 40, n % (mostPalette + 1) * (n % (mostPalette + 1)) << 9}
			table.Append(row...)
			want = append(want, row)
		}
		for i, row := range want {
			for col, value := range row {
				if got := table.At(i, col); got != value {
					t.Fatalf("%d bits, row %d, column %d: got %#x, want %#x", width, i, col, got, value)
				}
			}
			table.Release(i)
		}
	}
}
