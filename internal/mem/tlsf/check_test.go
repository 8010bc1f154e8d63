package tlsf

import (
	"strings"
	"testing"
)

func TestCheckFindsPlantedFaults(t *testing.T) {
	// A range has a taken block and then a free one.
	for want, plant := range map[string]func(h *Heap, taken, free *Block){
		"not whole units":     func(_ *Heap, _, free *Block) { free.Size++ },
		"bytes backed":        func(_ *Heap, _, free *Block) { free.Backed = -1 },
		"where its neighbour": func(_ *Heap, _, free *Block) { free.Addr += Unit },
		"has not merged":      func(h *Heap, taken, _ *Block) { h.insert(taken) },
		"not a free one":      func(h *Heap, _, _ *Block) { addFree(h, 1<<30, Unit) },
		"in the wrong bin":    func(_ *Heap, _, free *Block) { free.Size *= 2 },
		"is in no bin":        func(h *Heap, _, _ *Block) { h.levelMap = 0 },
	} {
		var h Heap
		r := h.AddRange(1<<20, 1<<20, 0)
		first := h.Release(r.First)
		h.Take(first, Unit)
		if err := h.Check([]Range{r}); err != nil {
			t.Fatal(err)
		}
		plant(&h, first, first.Right())
		if err := h.Check([]Range{r}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
