package dlpack

import (
	"fmt"

	"github.com/gpumem/gpumem/dtype"
)

// typeCodes has each type's DLDataTypeCode.
var typeCodes = map[dtype.Type]uint8{
	dtype.Int4: 0, dtype.Int8: 0, dtype.Int16: 0, dtype.Int32: 0, dtype.Int64: 0,
	dtype.Uint8: 1, dtype.Uint16: 1, dtype.Uint32: 1, dtype.Uint64: 1,
	dtype.Float16: 2, dtype.Float32: 2, dtype.Float64: 2,
	dtype.BFloat16:       4,
	dtype.Complex64:      5,
	dtype.Bool:           6,
	dtype.Float8E4M3:     10,
	dtype.Float8E4M3FNUZ: 11,
	dtype.Float8E5M2:     12,
	dtype.Float8E5M2FNUZ: 13,
	dtype.Float8E8M0:     14,
	dtype.Float6E2M3:     15,
	dtype.Float6E3M2:     16,
	dtype.Float4E2M1:     17,
}

const asBytes = "pass its bytes as uint8 instead"

func packed(t dtype.Type) bool { return t.Bits() < 8 }

func encodeType(t dtype.Type) (cType, error) {
	code, known := typeCodes[t]
	if !known {
		return cType{}, fmt.Errorf("DLPack has no code for %v; %s", t, asBytes)
	}
	return cType{code: code, bits: uint8(t.Bits()), lanes: 1}, nil
}

// decodeType allows several lanes only of a packed type, which is how PyTorch describes pairs of 4-bit floats.
func decodeType(c cType, flags uint64) (dtype.Type, error) {
	for t, code := range typeCodes {
		switch {
		case code != c.code || t.Bits() != int(c.bits):
			continue
		case c.lanes == 0 || c.lanes > 1 && !packed(t):
			return 0, fmt.Errorf("each element is a vector of %d %v; make the lanes a dimension", c.lanes, t)
		case packed(t) && flags&flagPadded != 0:
			return 0, fmt.Errorf("each %v is padded to a byte, and gpumem packs them; %s", t, asBytes)
		}
		return t, nil
	}
	return 0, fmt.Errorf("gpumem has no element type with code %d and %d bits; %s", c.code, c.bits, asBytes)
}
