package hazard

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/kernels"
)

func TestRowCheckerAgreesWithComparingEveryPair(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var checker RowChecker
	const rounds = 20_000
	refused := 0
	for round := range rounds {
		// Rows that are far apart get no bit each.
		spread := [...]int{1, 1, 1, 1 << 18}[round%4]
		rows, count := 16*spread, 1+random.IntN(4)
		dstRows, srcRows := make([]int, count), make([]int, count)
		for i := range count {
			dstRows[i], srcRows[i] = random.IntN(16)*spread, random.IntN(16)*spread
		}
		layers := make([]Layer, 1+random.IntN(4))
		var ranges []kernels.Range
		for n := range layers {
			place := func() uintptr { return uintptr(random.IntN(30) * 7 * spread) }
			l := Layer{Dst: place(), Src: place(), DstRows: rows, SrcRows: rows, RowSize: random.IntN(4)}
			if random.IntN(3) == 0 {
				l.Src = l.Dst
			}
			layers[n] = l
			for i := range count {
				ranges = append(ranges, kernels.Range{
					Dst: l.Dst + uintptr(dstRows[i]*l.RowSize), Src: l.Src + uintptr(srcRows[i]*l.RowSize), Size: l.RowSize,
				})
			}
		}
		err := checker.Check(layers, dstRows, srcRows)
		if (err != nil) != anyConflict(ranges) || err != nil && strings.Contains(err.Error(), "range") {
			t.Fatalf("rows %v from %v of %+v: got %v", dstRows, srcRows, layers, err)
		}
		if err != nil {
			refused++
		}
	}
	if refused < rounds/10 || refused > rounds*9/10 {
		t.Errorf("%d of %d were refused, so one answer is hardly tested", refused, rounds)
	}
}

func TestLayersThatShareNoDestinationAreNotComparedRowByRow(t *testing.T) {
	var checker RowChecker
	var layers []Layer
	for at := uintptr(1000); at < 2000; at += 200 {
		layers = append(layers, Layer{at, at, 10, 10, 10}, Layer{at + 100, 0, 10, 10, 10})
	}
	if err := checker.Check(layers, []int{9, 0}, []int{1, 1}); err != nil || len(checker.ranges) > 0 {
		t.Errorf("got %v after comparing %d rows", err, len(checker.ranges))
	}
}
