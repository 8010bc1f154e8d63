package elemtext

import (
	"math"
	"strconv"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

func TestAt(t *testing.T) {
	for _, c := range []struct {
		t     dtype.Type
		data  string
		index int
		want  string
	}{
		{dtype.Bool, "\x00\x02", 1, "true"},
		{dtype.Int4, "\xe1", 1, "-2"},
		{dtype.Int16, "\x00\x00\xfe\xff", 1, "-2"},
		{dtype.Int64, "\xff\xff\xff\xff\xff\xff\xff\x7f", 0, "9223372036854775807"},
		{dtype.Uint64, "\xff\xff\xff\xff\xff\xff\xff\xff", 0, "18446744073709551615"},
		{dtype.Float16, "\x66\x2e", 0, "0.1"},
		{dtype.BFloat16, "\x80\xff", 0, "-Inf"},
		{dtype.Float32, "\xcd\xcc\xcc\x3d", 0, "0.1"},
		{dtype.Float64, "\x01\x00\x00\x00\x00\x00\xf0\x3f", 0, "1.0000000000000002"},
		{dtype.Complex64, "\x00\x00\x80\x3f\x00\x00\x00\xc0", 0, "(1-2i)"},
		{dtype.Float8E4M3, "\x7f\x7e", 1, "448"},
		{dtype.Float8E8M0, "\xff", 0, "NaN"},
		{dtype.Float6E2M3, "\xc1\x8f\x88", 1, "-7.5"},
		{dtype.Float6E2M3, "\xc1\x8f\x88", 3, "-0.25"},
		{dtype.Float4E2M1, "\xb1", 1, "-1.5"},
	} {
		if got := At(c.t, []byte(c.data), c.index); got != c.want {
			t.Errorf("%s element %d of %x is %s, want %s", c.t, c.index, c.data, got, c.want)
		}
	}
}

func TestShortTextReadsBack(t *testing.T) {
	for _, typ := range []dtype.Type{dtype.Float16, dtype.BFloat16} {
		for code := range 1 << 16 {
			data, back := [2]byte{byte(code), byte(code >> 8)}, [2]byte{}
			text := At(typ, data[:], 0)
			value, err := strconv.ParseFloat(text, 32)
			if err != nil {
				t.Fatal(err)
			}
			if err := dtype.Encode(back[:], typ, []float32{float32(value)}); err != nil || back != data && !math.IsNaN(value) {
				t.Fatalf("%s %#x prints as %s, which reads back as %x (%v)", typ, code, text, back, err)
			}
		}
	}
}
