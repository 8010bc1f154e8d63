package elemtext

import "github.com/gpumem/gpumem/dtype"

var safetensorsNames = map[dtype.Type]string{
	dtype.Bool: "BOOL",
	dtype.Int8: "I8", dtype.Int16: "I16", dtype.Int32: "I32", dtype.Int64: "I64",
	dtype.Uint8: "U8", dtype.Uint16: "U16", dtype.Uint32: "U32", dtype.Uint64: "U64",
	dtype.Float16: "F16", dtype.BFloat16: "BF16", dtype.Float32: "F32", dtype.Float64: "F64", dtype.Complex64: "C64",
	dtype.Float8E4M3: "F8_E4M3", dtype.Float8E5M2: "F8_E5M2", dtype.Float8E8M0: "F8_E8M0",
	dtype.Float8E4M3FNUZ: "F8_E4M3FNUZ", dtype.Float8E5M2FNUZ: "F8_E5M2FNUZ",
	dtype.Float6E2M3: "F6_E2M3", dtype.Float6E3M2: "F6_E3M2", dtype.Float4E2M1: "F4",
}

var safetensorsTypes = func() map[string]dtype.Type {
	types := map[string]dtype.Type{}
	for t, name := range safetensorsNames {
		types[name] = t
	}
	return types
}()

// SafetensorsName is the format's spelling of t, such as "BF16". It is "" for a type that the format lacks.
func SafetensorsName(t dtype.Type) string { return safetensorsNames[t] }

// SafetensorsType is the type that the format spells exactly so, or 0.
func SafetensorsType(name []byte) dtype.Type { return safetensorsTypes[string(name)] }
