package main

import (
	"slices"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// addGraphPoolRows captures one model at six batch sizes, as a server does.
func (b *bench) addGraphPoolRows() {
	var chains []chain
	for batch := 1; batch <= 32; batch *= 2 {
		c := chain{alive: 3}
		// The widths of a transformer's activations, for four layers.
		for _, width := range slices.Repeat([]int{1, 3, 1, 1, 4, 1}, 4) {
			c.sizes = append(c.sizes, b.scaled(batch*width*1500*bytesize.KiB))
		}
		chains = append(chains, c)
	}
	alone := b.reservedByGraphPool(chains[len(chains)-1]).as("the largest alone")
	b.add(within("Six graphs in one graph pool, smallest first: peak reserved", 1.1, b.reservedByGraphPool(chains...), alone))
	slices.Reverse(chains)
	b.add(within("Six graphs in one graph pool, largest first: peak reserved", 1.1, b.reservedByGraphPool(chains...), alone))
}

func (b *bench) reservedByGraphPool(chains ...chain) figure {
	pool, err := b.dev.NewGraphPool()
	if err != nil {
		return failed(us, err)
	}
	return b.reservedByGraphs(pool, chains...)
}
