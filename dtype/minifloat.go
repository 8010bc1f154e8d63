package dtype

import "math"

const (
	float32Mantissa = 23
	float32Bias     = 127
	float32Sign     = 1 << 31
)

// specials says which codes of a minifloat are not numbers.
type specials uint8

const (
	noSpecials   specials = iota
	nanAtTop              // the greatest magnitude is NaN
	infAndNaN             // as in IEEE 754: the greatest exponent holds infinity and NaNs
	nanAtNegZero          // the code of negative zero is the only NaN
)

// A minifloat is a signed floating-point format of at most eight bits, with subnormals.
type minifloat struct {
	mantissa int   // stored bits
	bias     int   // of the exponent
	sign     uint8 // the sign bit; the bits below it are the magnitude
	largest  uint8 // magnitude of the largest finite value
	specials specials
}

var (
	e4m3     = minifloat{mantissa: 3, bias: 7, sign: 0x80, largest: 0x7e, specials: nanAtTop}
	e5m2     = minifloat{mantissa: 2, bias: 15, sign: 0x80, largest: 0x7b, specials: infAndNaN}
	e4m3fnuz = minifloat{mantissa: 3, bias: 8, sign: 0x80, largest: 0x7f, specials: nanAtNegZero}
	e5m2fnuz = minifloat{mantissa: 2, bias: 16, sign: 0x80, largest: 0x7f, specials: nanAtNegZero}
	e2m3     = minifloat{mantissa: 3, bias: 1, sign: 0x20, largest: 0x1f}
	e3m2     = minifloat{mantissa: 2, bias: 3, sign: 0x20, largest: 0x1f}
	e2m1     = minifloat{mantissa: 1, bias: 1, sign: 0x08, largest: 0x07}
)

func (m *minifloat) decode(code uint8) float32 {
	magnitude := code &^ m.sign
	var value float32
	switch {
	case m.specials == infAndNaN && magnitude == m.largest+1:
		value = float32(math.Inf(1))
	case magnitude > m.largest, m.specials == nanAtNegZero && code == m.sign:
		return float32(math.NaN())
	case magnitude>>m.mantissa == 0:
		value = float32(magnitude) / float32(int(1)<<(m.bias+m.mantissa-1))
	default:
		value = math.Float32frombits(uint32(magnitude)<<(float32Mantissa-m.mantissa) + m.biasGap())
	}
	if code&m.sign != 0 {
		return -value
	}
	return value
}

// encode rounds f to the nearest code. A format with no specials must not be given NaN.
func (m *minifloat) encode(f float32) uint8 {
	bits := math.Float32bits(f)
	var sign uint8
	if bits&float32Sign != 0 {
		sign = m.sign
	}
	magnitude := m.round(bits &^ float32Sign)
	switch {
	case magnitude == 0 && m.specials == nanAtNegZero:
		return 0
	case magnitude <= uint32(m.largest):
		return sign | uint8(magnitude)
	case m.specials == noSpecials:
		return sign | m.largest
	case m.specials == nanAtNegZero:
		return m.sign
	case isNaN(f):
		return sign | (m.sign - 1)
	}
	return sign | (m.largest + 1)
}

// round returns the magnitude nearest to a positive float32, as if the format's exponent had no upper bound.
func (m *minifloat) round(bits uint32) uint32 {
	const implicitOne = 1 << float32Mantissa
	dropped := float32Mantissa - m.mantissa
	exponent := int(bits>>float32Mantissa) - float32Bias + m.bias
	if exponent > 0 {
		return shiftToEven(bits-m.biasGap(), dropped)
	}
	// A subnormal loses one more bit for each step down. Long before 31 bits, nothing is left.
	return shiftToEven(bits%implicitOne+implicitOne, min(dropped+1-exponent, 31))
}

// biasGap is the difference between the two exponent biases, placed in a float32's exponent field.
func (m *minifloat) biasGap() uint32 { return uint32(float32Bias-m.bias) << float32Mantissa }

// shiftToEven divides x by 2^n and rounds to nearest, ties to even.
func shiftToEven(x uint32, n int) uint32 { return (x + 1<<(n-1) - 1 + x>>n&1) >> n }

func isNaN(f float32) bool { return math.IsNaN(float64(f)) }
