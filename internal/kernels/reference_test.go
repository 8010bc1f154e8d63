package kernels

import (
	"bytes"
	"fmt"
	"math"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

// interval holds what a computation in float32 may give. Both ends are NaN if that is what it must give.
type interval struct{ low, high float64 }

// slack covers the roundings in a sum of squares, which is at most 42 additions deep.
const slack = 2e-6

func around(x, margin float64) interval {
	if math.IsInf(x, 0) {
		return interval{x, x}
	}
	return interval{x - margin, x + margin}
}

// times takes a factor that is not negative.
func (i interval) times(factor float64) interval {
	low, high := i.low*factor, i.high*factor
	return interval{around(low, math.Abs(low)*slack).low, around(high, math.Abs(high)*slack).high}
}

func (i interval) rounded(p precision) interval { return interval{p.round(i.low), p.round(i.high)} }

func (i interval) holds(x float32) bool {
	return i.low <= float64(x) && float64(x) <= i.high || isNaN(x) && math.IsNaN(i.low)
}

// check compares the results of a norm with its definition, in float64.
func (c normCase) check(t *testing.T, got results) {
	in, row := c.inputs(c.ranks), 2*c.hidden
	sums, untouched := sumOf(c.elem, in.x...), filled(len(in.residual))
	if c.residual == inPlace || c.residual == apart {
		sums = sumOf(c.elem, sums, in.residual)
	}
	if c.residual == inPlace {
		untouched = in.residual
	}
	for rank, block := range got["residual out"] {
		want := bytes.Clone(untouched)
		first, end := c.tokensOf(rank, c.ranks)
		copy(want[first*row:end*row], sums[first*row:])
		expect(t, fmt.Sprint("the residual of rank ", rank), block, want)
	}
	for rank := range c.ranks {
		expect(t, fmt.Sprint("x of rank ", rank), got["x"][rank], in.x[rank])
		for _, name := range []string{"out", "scales"} {
			if blocks := got[name]; blocks != nil {
				expect(t, fmt.Sprintf("%s of rank %d against rank 0", name, rank), blocks[rank], blocks[0])
			}
		}
	}

	y, out, p := c.normalised(in, decode(c.elem, sums)), decode(c.out, got["out"][0]), precisions[c.out]
	if c.out == dtype.Float4E2M1 {
		c.checkFP4(t, y, out, got["scales"][0], float64(in.multiplier))
		return
	}
	for i, want := range y {
		if c.out != c.elem {
			want = want.times(float64(in.multiplier))
		}
		if want = want.rounded(p); !want.holds(out[i]) {
			t.Fatalf("element %d of token %d is %v; want %v", i%c.hidden, i/c.hidden, out[i], want)
		}
	}
}

func (c normCase) normalised(in *normInputs, sums []float32) []interval {
	y, weights, biases := make([]interval, 0, len(sums)), decode(c.elem, in.weight), make([]float32, c.hidden)
	if c.bias {
		biases = decode(c.elem, in.bias)
	}
	for token := range c.tokens {
		x, squares := sums[token*c.hidden:][:c.hidden], 0.0
		for _, value := range x {
			squares += float64(value) * float64(value)
		}
		if squares > math.MaxFloat32 {
			squares = math.Inf(1)
		}
		rms := math.Sqrt(squares/float64(c.hidden) + float64(in.epsilon))
		for i, value := range x {
			product, bias := float64(value)/rms*float64(weights[i]), float64(biases[i])
			y = append(y, around(product+bias, (math.Abs(product)+math.Abs(bias))*slack+4*math.SmallestNonzeroFloat32))
		}
	}
	return y
}

// checkFP4 reads the scales as an array of [token/128][group/4][token%32][token%128/32][group%4].
func (c normCase) checkFP4(t *testing.T, y []interval, out []float32, tiles []byte, multiplier float64) {
	input, e4m3, e2m1 := precisions[c.elem], precisions[dtype.Float8E4M3], precisions[c.out]
	scales, across, used := decode(dtype.Float8E4M3, tiles), (c.hidden+63)/64, filled((c.tokens+127)/128*((c.hidden+63)/64)*512)
	if len(tiles) != len(used) {
		t.Fatalf("the scales take %d bytes; want %d", len(tiles), len(used))
	}
	for token := range c.tokens {
		for group := range 4 * across {
			at, first := (((token/128*across+group/4)*32+token%32)*4+token%128/32)*4+group%4, token*c.hidden+16*group
			if used[at] = 0; 16*group >= c.hidden {
				continue
			}
			used[at] = tiles[at]
			var largest interval
			for i := first; i < first+16; i++ {
				y[i] = y[i].rounded(input)
				largest = interval{max(largest.low, y[i].low, -y[i].high), max(largest.high, y[i].high, -y[i].low)}
			}
			if want := largest.times(multiplier / 6).rounded(e4m3); !want.holds(scales[at]) {
				t.Fatalf("the scale of group %d of token %d is %v; want %v", group, token, scales[at], want)
			}
			for i := first; i < first+16 && !isNaN(scales[at]); i++ {
				var want interval
				if scales[at] != 0 {
					want = y[i].times(multiplier / float64(scales[at])).rounded(e2m1)
				}
				if !want.holds(out[i]) {
					t.Fatalf("element %d of token %d is %v with a scale of %v; want %v", i%c.hidden, token, out[i], scales[at], want)
				}
			}
		}
	}
	expect(t, "the padding of the scales", tiles, used)
}
