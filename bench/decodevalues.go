package main

import (
	"math"

	"github.com/gpumem/gpumem/dtype"
)

const normEpsilon = 1e-6

// The sources of values that are not ranks.
const (
	residualSource = -1 - iota
	weightSource
)

// mix is a hash. replays.ptx has the same one.
func mix(h uint32) uint32 {
	h *= 0x9e3779b1
	h = (h ^ h>>15) * 0x85ebca6b
	return h ^ h>>13
}

// inputValue is element i from a rank or another source: a multiple of 1/64 from -2 to 2. It is exact in bfloat16, and a
// sum of several is exact in float32.
func inputValue(source, i int) float64 {
	return float64(int(mix(mix(uint32(source))+uint32(i))>>24)-128) / 64
}

func inputValues(source, count int, factor float64) []dtype.BF16 {
	values := make([]dtype.BF16, count)
	for i := range values {
		values[i] = dtype.ToBF16(float32(inputValue(source, i) * factor))
	}
	return values
}

func roundToBF16(x float64) float64 { return float64(dtype.ToBF16(float32(x)).Float32()) }

func referenceSum(ranks, i int) (sum float64) {
	for rank := range ranks {
		sum += inputValue(rank, i)
	}
	return roundToBF16(sum)
}

// referenceNorm rounds where AllReduceNorm says that it does, apart from the result.
func referenceNorm(ranks, tokens, hidden int) []float64 {
	out := make([]float64, tokens*hidden)
	for first := 0; first < len(out); first += hidden {
		token, squares := out[first:first+hidden], 0.0
		for i := range token {
			token[i] = roundToBF16(referenceSum(ranks, first+i) + inputValue(residualSource, first+i))
			squares += token[i] * token[i]
		}
		rms := math.Sqrt(squares/float64(hidden) + normEpsilon)
		for i := range token {
			token[i] *= inputValue(weightSource, i) / rms
		}
	}
	return out
}

// mostRounding is half a unit in the last place, and a little for arithmetic in float32.
const mostRounding = 0.501

// worstError is in units of the last place of bfloat16. It is NaN if any value is.
func worstError(got []dtype.BF16, want []float64) (worst float64) {
	for i, x := range got {
		_, exponent := math.Frexp(max(math.Abs(want[i]), 0x1p-126))
		worst = max(worst, math.Ldexp(math.Abs(float64(x.Float32())-want[i]), 8-exponent))
	}
	return worst
}
