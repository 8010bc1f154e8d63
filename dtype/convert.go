package dtype

import (
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/format/packed"
)

// Decode converts len(dst) elements of type t to float32. src must be exactly t.Size(len(dst)) bytes long.
//
// The result is exact, except that float64 and integers beyond 2^24 round to nearest, ties to even.
// A complex64 with an imaginary part is an error. After an error dst is unchanged.
func Decode(dst []float32, t Type, src []byte) error {
	if err := checkLength("decode", t, len(dst), len(src)); err != nil {
		return err
	}
	if t == Complex64 {
		for i := range dst {
			if decodeFloat32(packed.Get(src, 32, 2*i+1)) != 0 {
				return fmt.Errorf("dtype: decode %s: element %d has an imaginary part; decode twice as many float32 to get both parts", t, i)
			}
		}
	}
	decode, width := codecs[t].decode, t.Bits()
	for i := range dst {
		dst[i] = decode(packed.Get(src, width, i))
	}
	return nil
}

// Encode converts src to elements of type t, rounding to nearest, ties to even. dst must be exactly t.Size(len(src))
// bytes long; spare bits in its last byte become zero.
//
// Integers saturate. A float that is too large becomes what the comment on its [Type] says. NaN is true as a bool and
// an error for any other type that has no NaN. After an error dst is unchanged.
func Encode(dst []byte, t Type, src []float32) error {
	if err := checkLength("encode", t, len(src), len(dst)); err != nil {
		return err
	}
	if codecs[t].refusesNaN {
		if i := slices.IndexFunc(src, isNaN); i >= 0 {
			return fmt.Errorf("dtype: encode %s: element %d is NaN, which the type cannot hold; replace it first", t, i)
		}
	}
	encode, width := codecs[t].encode, t.Bits()
	for i, f := range src {
		packed.Append(dst, width, i, encode(f))
	}
	return nil
}

func checkLength(verb string, t Type, count, length int) error {
	size, err := t.Size(count)
	if err != nil {
		return err
	}
	if length != size {
		return fmt.Errorf("dtype: %s %d %s elements: they take %d bytes, but the slice has %d", verb, count, t, size, length)
	}
	return nil
}

// A codec converts between float32 and the bits of one element.
type codec struct {
	decode     func(uint64) float32
	encode     func(float32) uint64
	refusesNaN bool
}

var codecs = [len(types)]codec{
	Bool:           {decode: decodeBool, encode: encodeBool},
	Int4:           signedCodec(4),
	Int8:           signedCodec(8),
	Int16:          signedCodec(16),
	Int32:          signedCodec(32),
	Int64:          signedCodec(64),
	Uint8:          unsignedCodec(8),
	Uint16:         unsignedCodec(16),
	Uint32:         unsignedCodec(32),
	Uint64:         unsignedCodec(64),
	Float32:        {decode: decodeFloat32, encode: encodeFloat32},
	Complex64:      {decode: decodeFloat32, encode: encodeFloat32}, // the real part is the low half
	Float8E4M3:     e4m3.codec(),
	Float8E5M2:     e5m2.codec(),
	Float8E4M3FNUZ: e4m3fnuz.codec(),
	Float8E5M2FNUZ: e5m2fnuz.codec(),
	Float6E2M3:     e2m3.codec(),
	Float6E3M2:     e3m2.codec(),
	Float4E2M1:     e2m1.codec(),
	Float16: {
		decode: func(code uint64) float32 { return F16(code).Float32() },
		encode: func(f float32) uint64 { return uint64(ToF16(f)) },
	},
	BFloat16: {
		decode: func(code uint64) float32 { return BF16(code).Float32() },
		encode: func(f float32) uint64 { return uint64(ToBF16(f)) },
	},
	Float8E8M0: {
		decode: func(code uint64) float32 { return F8E8M0(code).Float32() },
		encode: func(f float32) uint64 { return uint64(ToF8E8M0(f)) },
	},
	Float64: {
		decode: func(code uint64) float32 { return float32(math.Float64frombits(code)) },
		encode: func(f float32) uint64 { return math.Float64bits(float64(f)) },
	},
}

func decodeFloat32(code uint64) float32 { return math.Float32frombits(uint32(code)) }
func encodeFloat32(f float32) uint64    { return uint64(math.Float32bits(f)) }
func decodeBool(code uint64) float32    { return float32(min(code, 1)) }

func encodeBool(f float32) uint64 {
	if f == 0 {
		return 0
	}
	return 1
}

func (m *minifloat) codec() codec {
	return codec{
		decode:     func(code uint64) float32 { return m.decode(uint8(code)) },
		encode:     func(f float32) uint64 { return uint64(m.encode(f)) },
		refusesNaN: m.specials == noSpecials,
	}
}

func signedCodec(width int) codec {
	bound := math.Ldexp(1, width-1)
	return codec{
		decode: func(code uint64) float32 { return float32(packed.Signed(code, width)) },
		encode: func(f float32) uint64 {
			whole := math.RoundToEven(float64(f))
			if whole >= bound {
				return 1<<(width-1) - 1
			}
			return uint64(int64(max(whole, -bound)))
		},
		refusesNaN: true,
	}
}

func unsignedCodec(width int) codec {
	bound := math.Ldexp(1, width)
	return codec{
		decode: func(code uint64) float32 { return float32(code) },
		encode: func(f float32) uint64 {
			whole := math.RoundToEven(float64(f))
			if whole >= bound {
				return math.MaxUint64
			}
			return uint64(max(whole, 0))
		},
		refusesNaN: true,
	}
}
