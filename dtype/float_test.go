package dtype_test

import (
	"math"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

var (
	nan = float32(math.NaN())
	inf = float32(math.Inf(1))
)

// A format restates a type from its specification, in float64 arithmetic that shares nothing with the package.
type format struct {
	t                        dtype.Type
	exponent, mantissa, bias int
	largest, overflow        float32
	unsignedZero             bool
}

var formats = []format{
	{dtype.Float16, 5, 10, 15, 65504, inf, false},
	{dtype.BFloat16, 8, 7, 127, 0x1.fep127, inf, false},
	{dtype.Float8E4M3, 4, 3, 7, 448, nan, false},
	{dtype.Float8E5M2, 5, 2, 15, 57344, inf, false},
	{dtype.Float8E4M3FNUZ, 4, 3, 8, 240, nan, true},
	{dtype.Float8E5M2FNUZ, 5, 2, 16, 57344, nan, true},
	{dtype.Float6E2M3, 2, 3, 1, 7.5, 7.5, false},
	{dtype.Float6E3M2, 3, 2, 3, 28, 28, false},
	{dtype.Float4E2M1, 2, 1, 1, 6, 6, false},
}

// rung is the nth non-negative value, as if the exponent had no bound.
func (f format) rung(n int) float64 {
	exponent, fraction := n>>f.mantissa, math.Ldexp(float64(n%(1<<f.mantissa)), -f.mantissa)
	if exponent == 0 {
		return math.Ldexp(fraction, 1-f.bias)
	}
	return math.Ldexp(1+fraction, exponent-f.bias)
}

func (f format) value(code int) float32 {
	signBit := 1 << (f.exponent + f.mantissa)
	n := code % signBit
	value := float32(f.rung(n))
	if f.rung(n) > float64(f.largest) {
		if value = nan; f.overflow == inf && n%(1<<f.mantissa) == 0 {
			value = inf
		}
	}
	switch {
	case code == signBit && f.unsignedZero:
		return nan
	case code >= signBit:
		return -value
	}
	return value
}

func same(a, b float32) bool {
	return math.Float32bits(a) == math.Float32bits(b) || math.IsNaN(float64(a)) && math.IsNaN(float64(b))
}

func decodeOne(t *testing.T, typ dtype.Type, code int) float32 {
	var got [1]float32
	if err := dtype.Decode(got[:], typ, []byte{byte(code), byte(code >> 8)}[:(typ.Bits()+7)/8]); err != nil {
		t.Fatal(err)
	}
	return got[0]
}

// checkRounding goes through Decode, which the tests of every pattern prove.
func checkRounding(t *testing.T, typ dtype.Type, in, want float32) {
	var data [2]byte
	if err := dtype.Encode(data[:(typ.Bits()+7)/8], typ, []float32{in}); err != nil {
		t.Fatal(err)
	}
	if got := decodeOne(t, typ, int(data[0])|int(data[1])<<8); !same(got, want) {
		t.Fatalf("%x as %s is %x, want %x", in, typ, got, want)
	}
}

func TestDecodeEveryPattern(t *testing.T) {
	for _, f := range formats {
		for code := range 1 << f.t.Bits() {
			if got, want := decodeOne(t, f.t, code), f.value(code); !same(got, want) {
				t.Fatalf("%s %#x is %v, want %v", f.t, code, got, want)
			}
		}
	}
}

func TestEncodeEveryValueAndMidpoint(t *testing.T) {
	for _, f := range formats {
		check := func(in float32, rung int) {
			want := float32(f.rung(rung))
			if want > f.largest {
				want = f.overflow
			}
			checkRounding(t, f.t, in, want)
			if want != 0 || !f.unsignedZero {
				want = -want
			}
			checkRounding(t, f.t, -in, want)
		}
		n := 0
		for ; f.rung(n) <= float64(f.largest); n++ {
			midpoint := float32((f.rung(n) + f.rung(n+1)) / 2)
			check(float32(f.rung(n)), n)
			check(math.Nextafter32(midpoint, 0), n)
			check(midpoint, n+n%2)
			check(math.Nextafter32(midpoint, inf), n+1)
		}
		for huge := 2 * f.largest; huge < inf; huge *= 2 {
			check(huge, n)
		}
		check(math.MaxFloat32, n)
		check(inf, n)
		for tiny := float32(f.rung(1) / 2); tiny > 0; tiny /= 2 {
			check(tiny, 0)
		}
	}
}

func TestNaNStaysNaN(t *testing.T) {
	for _, f := range append(formats, format{t: dtype.Float8E8M0}) {
		if f.t.Bits() < 8 {
			continue
		}
		for _, bits := range []uint32{0x7fc00000, 0xffc00000, 0x7f800001, 0xff800001, 0x7fffffff, 0xffffffff} {
			checkRounding(t, f.t, math.Float32frombits(bits), nan)
		}
	}
}

func TestE8M0(t *testing.T) {
	const typ = dtype.Float8E8M0
	for code := range 255 {
		value, next := float32(math.Ldexp(1, code-127)), nan
		if code < 254 {
			next = 2 * value
		}
		if got := decodeOne(t, typ, code); got != value {
			t.Fatalf("%#x is %v, want %v", code, got, value)
		}
		checkRounding(t, typ, value, value)
		checkRounding(t, typ, math.Nextafter32(1.5*value, 0), value)
		checkRounding(t, typ, 1.5*value, next)
		checkRounding(t, typ, -value, nan)
	}
	checkRounding(t, typ, 0, 0x1p-127)
	checkRounding(t, typ, inf, nan)
}
