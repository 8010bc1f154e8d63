// Package elemtext spells single elements of any type, for printing tensors, and the types as safetensors does.
package elemtext

import (
	"math"
	"strconv"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/packed"
)

// At spells the element at index in data, so that the text reads back as the same value.
// The caller sees to it that t is valid and that data holds the element.
func At(t dtype.Type, data []byte, index int) string {
	code := packed.Get(data, t.Bits(), index)
	switch t {
	case dtype.Bool:
		return strconv.FormatBool(code != 0)
	case dtype.Int4, dtype.Int8, dtype.Int16, dtype.Int32, dtype.Int64:
		return strconv.FormatInt(packed.Signed(code, t.Bits()), 10)
	case dtype.Uint8, dtype.Uint16, dtype.Uint32, dtype.Uint64:
		return strconv.FormatUint(code, 10)
	case dtype.Float16:
		return dtype.F16(code).String()
	case dtype.BFloat16:
		return dtype.BF16(code).String()
	case dtype.Float32:
		return strconv.FormatFloat(float32Of(code), 'g', -1, 32)
	case dtype.Float64:
		return strconv.FormatFloat(math.Float64frombits(code), 'g', -1, 64)
	case dtype.Complex64:
		return strconv.FormatComplex(complex(float32Of(code), float32Of(code>>32)), 'g', -1, 64)
	default: // a float of at most one byte
		var value [1]float32
		if err := dtype.Decode(value[:], t, []byte{byte(code)}); err != nil {
			return err.Error()
		}
		return strconv.FormatFloat(float64(value[0]), 'g', -1, 32)
	}
}

func float32Of(code uint64) float64 { return float64(math.Float32frombits(uint32(code))) }
