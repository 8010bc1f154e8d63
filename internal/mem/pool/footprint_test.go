package pool

import (
	"math/rand/v2"
	"testing"
)

func TestFootprintCoversItsRangesAndLittleElse(t *testing.T) {
	const unit, units, perStripe = 1 << (stripeBits - 2), 1024, 4
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		f := footprint{from: units * unit}
		var added, covered [units]bool
		var marked [64]bool
		for range 1 + random.IntN(4) {
			from := random.IntN(units)
			to := min(from+1+random.IntN(1<<random.IntN(10)), units)
			f.add(uintptr(from*unit), uintptr(to*unit))
			for i := from; i < to; i++ {
				added[i], marked[i/perStripe%64] = true, true
			}
		}
		for from, to := f.next(0, units*unit); from < to; from, to = f.next(to, units*unit) {
			for i := from / unit; i < to/unit; i++ {
				covered[i] = true
			}
		}
		for i := range units {
			if added[i] && !covered[i] || covered[i] && !marked[i/perStripe%64] {
				t.Fatalf("%+v: unit %d is added: %v, and covered: %v", f, i, added[i], covered[i])
			}
		}
	}
}
