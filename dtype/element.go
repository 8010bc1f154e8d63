package dtype

import (
	"math"
	"strconv"

	"github.com/x448/float16"
)

// Element is the set of Go types that hold one element of a [Type]. It may gain members.
type Element interface {
	bool | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | float32 | float64 | complex64 |
		F16 | BF16 | F8E4M3 | F8E5M2 | F8E4M3FNUZ | F8E5M2FNUZ | F8E8M0
}

// Of returns the Type whose elements T holds.
func Of[T Element]() Type {
	switch any((*T)(nil)).(type) {
	case *bool:
		return Bool
	case *int8:
		return Int8
	case *int16:
		return Int16
	case *int32:
		return Int32
	case *int64:
		return Int64
	case *uint8:
		return Uint8
	case *uint16:
		return Uint16
	case *uint32:
		return Uint32
	case *uint64:
		return Uint64
	case *float32:
		return Float32
	case *float64:
		return Float64
	case *complex64:
		return Complex64
	case *F16:
		return Float16
	case *BF16:
		return BFloat16
	case *F8E4M3:
		return Float8E4M3
	case *F8E5M2:
		return Float8E5M2
	case *F8E4M3FNUZ:
		return Float8E4M3FNUZ
	case *F8E5M2FNUZ:
		return Float8E5M2FNUZ
	case *F8E8M0:
		return Float8E8M0
	}
	return 0
}

// F16 holds the bits of one [Float16]. F16(1) is the bit pattern 1; the number one is ToF16(1).
type F16 uint16

// ToF16 rounds f to the nearest F16, ties to even.
func ToF16(f float32) F16 { return F16(float16.Fromfloat32(f)) }

// Float32 returns the exact value.
func (x F16) Float32() float32 { return float16.Float16(x).Float32() }

// String returns a short decimal that rounds back to x.
func (x F16) String() string {
	return shortest(x.Float32(), func(f float32) bool { return ToF16(f) == x })
}

// BF16 holds the bits of one [BFloat16].
type BF16 uint16

// ToBF16 rounds f to the nearest BF16, ties to even.
func ToBF16(f float32) BF16 {
	bits := math.Float32bits(f)
	if isNaN(f) {
		const quiet = 0x40 // without it, a payload in the low half alone would leave infinity
		return BF16(bits>>16 | quiet)
	}
	return BF16(shiftToEven(bits, 16))
}

// Float32 returns the exact value.
func (x BF16) Float32() float32 { return math.Float32frombits(uint32(x) << 16) }

// String returns a short decimal that rounds back to x.
func (x BF16) String() string {
	return shortest(x.Float32(), func(f float32) bool { return ToBF16(f) == x })
}

// F8E4M3 holds the bits of one [Float8E4M3].
type F8E4M3 uint8

// ToF8E4M3 rounds f to the nearest F8E4M3, ties to even.
func ToF8E4M3(f float32) F8E4M3 { return F8E4M3(e4m3.encode(f)) }

// Float32 returns the exact value.
func (x F8E4M3) Float32() float32 { return e4m3.decode(uint8(x)) }

// String returns the value in decimal.
func (x F8E4M3) String() string { return decimal(x.Float32()) }

// F8E5M2 holds the bits of one [Float8E5M2].
type F8E5M2 uint8

// ToF8E5M2 rounds f to the nearest F8E5M2, ties to even.
func ToF8E5M2(f float32) F8E5M2 { return F8E5M2(e5m2.encode(f)) }

// Float32 returns the exact value.
func (x F8E5M2) Float32() float32 { return e5m2.decode(uint8(x)) }

// String returns the value in decimal.
func (x F8E5M2) String() string { return decimal(x.Float32()) }

// F8E4M3FNUZ holds the bits of one [Float8E4M3FNUZ].
type F8E4M3FNUZ uint8

// ToF8E4M3FNUZ rounds f to the nearest F8E4M3FNUZ, ties to even.
func ToF8E4M3FNUZ(f float32) F8E4M3FNUZ { return F8E4M3FNUZ(e4m3fnuz.encode(f)) }

// Float32 returns the exact value.
func (x F8E4M3FNUZ) Float32() float32 { return e4m3fnuz.decode(uint8(x)) }

// String returns the value in decimal.
func (x F8E4M3FNUZ) String() string { return decimal(x.Float32()) }

// F8E5M2FNUZ holds the bits of one [Float8E5M2FNUZ].
type F8E5M2FNUZ uint8

// ToF8E5M2FNUZ rounds f to the nearest F8E5M2FNUZ, ties to even.
func ToF8E5M2FNUZ(f float32) F8E5M2FNUZ { return F8E5M2FNUZ(e5m2fnuz.encode(f)) }

// Float32 returns the exact value.
func (x F8E5M2FNUZ) Float32() float32 { return e5m2fnuz.decode(uint8(x)) }

// String returns the value in decimal.
func (x F8E5M2FNUZ) String() string { return decimal(x.Float32()) }

// F8E8M0 holds the bits of one [Float8E8M0].
type F8E8M0 uint8

const e8m0NaN = 0xff

// ToF8E8M0 rounds f to the nearest power of two, ties upward. Zero gives the least value, 2^-127, and a negative
// number gives NaN.
func ToF8E8M0(f float32) F8E8M0 {
	switch {
	case isNaN(f) || f < 0:
		return e8m0NaN
	case f < 0x1.8p-127:
		return 0
	}
	const half = 1 << (float32Mantissa - 1)
	return F8E8M0((math.Float32bits(f) + half) >> float32Mantissa)
}

// Float32 returns the exact value.
func (x F8E8M0) Float32() float32 {
	switch x {
	case e8m0NaN:
		return float32(math.NaN())
	case 0:
		return 0x1p-127
	}
	return math.Float32frombits(uint32(x) << float32Mantissa)
}

// String returns the value in decimal.
func (x F8E8M0) String() string { return decimal(x.Float32()) }

func decimal(f float32) string { return strconv.FormatFloat(float64(f), 'g', -1, 32) }

// shortest formats f with the fewest digits that satisfy same, but keeps a whole number whole: 65504, not 65500.
func shortest(f float32, same func(float32) bool) string {
	const float32Digits = 9
	value := float64(f)
	if isNaN(f) || value == math.Trunc(value) && math.Abs(value) < 1e6 {
		return decimal(f)
	}
	for digits := 1; digits < float32Digits; digits++ {
		short, err := strconv.ParseFloat(strconv.FormatFloat(value, 'g', digits, 32), 32)
		if err == nil && same(float32(short)) {
			return decimal(float32(short))
		}
	}
	return decimal(f)
}
