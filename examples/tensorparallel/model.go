package main

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/gpumem/gpumem/dtype"
)

// weights is a whole layer: the matrix W, and the gains of its norm.
type weights struct {
	matrix, gains []dtype.F16
	moves         []int // where each column of x goes, if W is a permutation
}

// newModel makes dense matrices for a GPU. The host device gets permutations, whose products are copies: a graph can hold
// those, and not a Go function.
func newModel(random *rand.Rand, dense bool) []weights {
	model := make([]weights, depth)
	for i := range model {
		w := weights{matrix: randomValues(random, width*width, -0.25, 0.25), gains: randomValues(random, width, 0.5, 1.5)}
		if !dense {
			clear(w.matrix)
			w.moves = random.Perm(width)
			for row, column := range w.moves {
				w.matrix[row*width+column] = dtype.ToF16(1)
			}
		}
		model[i] = w
	}
	return model
}

func randomValues(random *rand.Rand, count int, low, high float32) []dtype.F16 {
	values := make([]dtype.F16, count)
	for i := range values {
		values[i] = dtype.ToF16(low + (high-low)*random.Float32())
	}
	return values
}

// reference runs the model unsplit, in float32.
func reference(model []weights, input []dtype.F16) (output []float32) {
	for token := range tokens {
		var x [width]float32
		for i := range x {
			x[i] = input[token*width+i].Float32()
		}
		residual := x
		for _, w := range model {
			var squares float32
			for i := range residual {
				for k := range x {
					residual[i] += x[k] * w.matrix[k*width+i].Float32()
				}
				squares += residual[i] * residual[i]
			}
			rms := float32(math.Sqrt(float64(squares/width + epsilon)))
			for i := range x {
				x[i] = residual[i] / rms * w.gains[i].Float32()
			}
		}
		output = append(output, x[:]...)
	}
	return output
}

// compare allows for the rounding of each layer's results to float16.
func compare(got []dtype.F16, want []float32) error {
	for i, value := range got {
		if off := math.Abs(float64(value.Float32() - want[i])); off > 0.02 || math.IsNaN(off) {
			return fmt.Errorf("value %d is %v, and should be %v", i, value, want[i])
		}
	}
	return nil
}
