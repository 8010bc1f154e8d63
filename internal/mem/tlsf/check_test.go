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
		"not a free one":      func(h *Heap, _, _ *Block) { h.AddRange(1<<30, Unit, 0) },
		"in the wrong bin":    func(_ *Heap, _, free *Block) { free.Size *= 2 },
		"is in no bin":        func(h *Heap, _, _ *Block) { h.levelMap = 0 },
	} {
		var h Heap
		first := h.AddRange(1<<20, 1<<20, 0)
		h.Take(first, Unit)
		if err := h.Check([]*Block{first}); err != nil {
			t.Fatal(err)
		}
		plant(&h, first, first.Right())
		if err := h.Check([]*Block{first}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
