package hazard

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/internal/kernels"
)

func conflicts(ranges []kernels.Range, c Conflict) bool {
	r, w := ranges[c.Copy], ranges[c.Writer]
	start := r.Dst
	if c.Reads {
		start = r.Src
	}
	return (c.Reads || c.Copy != c.Writer) && r.Size > 0 && w.Size > 0 &&
		start < w.Dst+uintptr(w.Size) && w.Dst < start+uintptr(r.Size)
}

func anyConflict(ranges []kernels.Range) bool {
	for i := range ranges {
		for j := range ranges {
			if conflicts(ranges, Conflict{i, j, false}) || conflicts(ranges, Conflict{i, j, true}) {
				return true
			}
		}
	}
	return false
}

// tiled lays ranges edge to edge, so that moving one by a byte makes the least possible conflict.
func tiled(random *rand.Rand) []kernels.Range {
	ranges := make([]kernels.Range, 1+random.IntN(100))
	at, scale := uintptr(1<<20), 1<<random.IntN(12)
	for i := range ranges {
		ranges[i].Size = random.IntN(scale + 1)
	}
	if random.IntN(2) == 0 {
		ranges[len(ranges)-1].Size = 1 << 30 // crowds the others into one cell
	}
	apart := random.IntN(2) == 0
	for i := range ranges {
		r := &ranges[i]
		r.Dst, r.Src = at, 1<<40
		if at += uintptr(r.Size); !apart {
			r.Src, at = at, at+uintptr(r.Size)
		}
	}
	if random.IntN(3) > 0 {
		random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
	}
	return ranges
}

func TestAgreesWithComparingAllPairs(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var checker Checker
	seen := map[[2]bool]int{}
	for round := range 5000 {
		ranges := tiled(random)
		r := &ranges[random.IntN(len(ranges))]
		*[]*uintptr{&r.Dst, &r.Src}[random.IntN(2)] += uintptr(random.IntN(3) - 1)
		checker.budget = 0
		err := checker.Check(ranges)
		found, refused := errors.AsType[*Conflict](err)
		if refused != anyConflict(ranges) || refused && !conflicts(ranges, *found) {
			t.Fatalf("round %d: got %v for %v", round, err, ranges)
		}
		seen[[2]bool{refused, checker.budget < 0}]++
	}
	if len(seen) != 4 {
		t.Errorf("not every pair of refused and sorted was tried: %v", seen)
	}
}
