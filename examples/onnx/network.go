package main

import (
	"fmt"
	"math"
	"math/rand/v2"
)

const inputWidth, hiddenWidth, outputWidth = 64, 256, 10

// network is a perceptron with three hidden layers and random weights.
type network []layer

// layer is tanh(x weights + bias).
type layer struct {
	in, out       int
	weights, bias []float32
}

func newNetwork() (net network) {
	in := inputWidth
	for _, out := range []int{hiddenWidth, hiddenWidth, hiddenWidth, outputWidth} {
		scale := 1 / math.Sqrt(float64(in)) // keeps tanh from saturating, which would hide errors
		net = append(net, layer{in, out, randomValues(in*out, scale), randomValues(out, scale)})
		in = out
	}
	return net
}

func randomValues(count int, scale float64) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(rand.NormFloat64() * scale)
	}
	return values
}

func (l layer) apply(x []float32) []float32 {
	y := make([]float32, len(x)/l.in*l.out)
	for at := range y {
		row, column := at/l.out, at%l.out
		sum := float64(l.bias[column])
		for i := range l.in {
			sum += float64(x[row*l.in+i] * l.weights[i*l.out+column])
		}
		y[at] = float32(math.Tanh(sum))
	}
	return y
}

// verify computes the network in plain Go.
func (net network) verify(input, output []float32) error {
	want := input
	for _, l := range net {
		want = l.apply(want)
	}
	for at := range want {
		if near := math.Abs(float64(output[at]-want[at])) < 1e-4; !near {
			return fmt.Errorf("element (%d, %d) of the output is %g, not %g", at/outputWidth, at%outputWidth, output[at], want[at])
		}
	}
	return nil
}
