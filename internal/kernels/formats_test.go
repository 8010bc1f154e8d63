package kernels

import (
	"math"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

// precision describes a type by its numbers alone, so that the tests' rounding shares nothing with the twins'.
type precision struct {
	fractionBits, leastExponent int
	largest, beyond             float64
}

var precisions = map[dtype.Type]precision{
	dtype.Float16:    {10, -14, 65504, math.Inf(1)},
	dtype.BFloat16:   {7, -126, 0x1.fep127, math.Inf(1)},
	dtype.Float8E4M3: {3, -6, 448, 448},
	dtype.Float4E2M1: {1, 0, 6, 6},
}

func (p precision) round(x float64) float64 {
	const bias, fractionBits = 1023, 52
	exponent := int(math.Float64bits(math.Abs(x))>>fractionBits) - bias
	unit := math.Float64frombits(uint64(max(exponent, p.leastExponent)-p.fractionBits+bias) << fractionBits)
	if x = math.RoundToEven(x/unit) * unit; math.Abs(x) > p.largest {
		return math.Copysign(p.beyond, x)
	}
	return x
}

// Every tie of both types is a bfloat16.
func TestNarrowingRoundsToNearestEvenAndSaturates(t *testing.T) {
	for _, c := range []struct {
		elem   dtype.Type
		narrow func(float32) byte
		nan    byte
	}{
		{dtype.Float8E4M3, func(x float32) byte { return byte(toE4M3(x)) }, 0x7f},
		{dtype.Float4E2M1, toE2M1, 0},
	} {
		for high := range uint32(1 << 16) {
			for _, low := range []uint32{0, 1, 0xffff} {
				x := math.Float32frombits(high<<16 | low)
				code, want := c.narrow(x), precisions[c.elem].round(float64(x))
				got := float64(decode(c.elem, []byte{code})[0])
				if isNaN(x) && code != c.nan || !isNaN(x) && math.Float64bits(got) != math.Float64bits(want) {
					t.Fatalf("%x gives the %v %#x, which is %v; want %v", x, c.elem, code, got, want)
				}
			}
		}
	}
}
