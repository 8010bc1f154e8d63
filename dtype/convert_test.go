package dtype_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

func TestLayout(t *testing.T) {
	type floats = []float32
	for _, c := range []struct {
		t    dtype.Type
		in   floats
		hex  string
		back floats
	}{
		{dtype.Bool, floats{0, -0.1, nan}, "000101", floats{0, 1, 1}},
		{dtype.Int4, floats{1, -2, -9}, "e108", floats{1, -2, -8}},
		{dtype.Float6E2M3, floats{0.125, -7.5, 1, -0.25, 7.5}, "c18f881f", floats{0.125, -7.5, 1, -0.25, 7.5}},
		{dtype.Int32, floats{-2, 0x1p31, -inf}, "feffffff ffffff7f 00000080", floats{-2, 0x1p31, -0x1p31}},
		{dtype.Uint32, floats{-2, 0x1p31, inf}, "00000000 00000080 ffffffff", floats{0, 0x1p31, 0x1p32}},
		{dtype.Int64, floats{-1, 0x1p63, -inf}, "ffffffffffffffff ffffffffffffff7f 0000000000000080", floats{-1, 0x1p63, -0x1p63}},
		{dtype.Uint64, floats{0x1p63, 0x1p64}, "0000000000000080 ffffffffffffffff", floats{0x1p63, 0x1p64}},
		{dtype.Float16, floats{1, -2}, "003c 00c0", floats{1, -2}},
		{dtype.Float32, floats{1, -2}, "0000803f 000000c0", floats{1, -2}},
		{dtype.Float64, floats{1}, "000000000000f03f", floats{1}},
		{dtype.Complex64, floats{1, -2}, "0000803f00000000 000000c000000000", floats{1, -2}},
	} {
		want := unhex(t, c.hex)
		data, back := bytes.Repeat([]byte{0xff}, len(want)), make(floats, len(c.in))
		if err := dtype.Encode(data, c.t, c.in); err != nil || !bytes.Equal(data, want) {
			t.Errorf("%s: encoded %x, %v; want %s", c.t, data, err, c.hex)
		}
		if err := dtype.Decode(back, c.t, want); err != nil || !slices.Equal(back, c.back) {
			t.Errorf("%s: decoded %v, %v; want %v", c.t, back, err, c.back)
		}
	}
}

func unhex(t *testing.T, text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestEverySmallInteger(t *testing.T) {
	for typ, bounds := range map[dtype.Type][2]int{
		dtype.Int4: {-8, 7}, dtype.Int8: {-128, 127}, dtype.Uint8: {0, 255}, dtype.Int16: {-32768, 32767}, dtype.Uint16: {0, 65535},
	} {
		clamp := func(n int) float32 { return float32(min(max(n, bounds[0]), bounds[1])) }
		for n := bounds[0] - 2; n <= bounds[1]+2; n++ {
			if got := decodeOne(t, typ, n); clamp(n) == float32(n) && got != float32(n) {
				t.Fatalf("%s %d decodes as %v", typ, n, got)
			}
			midpoint := float32(n) + 0.5
			checkRounding(t, typ, float32(n), clamp(n))
			checkRounding(t, typ, math.Nextafter32(midpoint, -inf), clamp(n))
			checkRounding(t, typ, midpoint, clamp(n+n&1))
			checkRounding(t, typ, math.Nextafter32(midpoint, inf), clamp(n+1))
		}
	}
}

func TestWideIntegersRoundOnce(t *testing.T) {
	// 2^60 + 2^36 + 1 lies just above a midpoint, onto which a detour through float64 would put it.
	for _, typ := range []dtype.Type{dtype.Int64, dtype.Uint64} {
		var got [1]float32
		if err := dtype.Decode(got[:], typ, unhex(t, "0100000010000010")); err != nil || got[0] != 0x1p60+0x1p37 {
			t.Errorf("%s: got %x, %v", typ, got[0], err)
		}
	}
}

func TestRefusalsChangeNothing(t *testing.T) {
	data, values := []byte{9, 9}, []float32{9, 9}
	for want, err := range map[string]error{
		"int8: element 1 is NaN":            dtype.Encode(data, dtype.Int8, []float32{1, nan}),
		"float6_e3m2fn: element 1 is NaN":   dtype.Encode(data, dtype.Float6E3M2, []float32{1, nan}),
		"take 4 bytes, but the slice has 2": dtype.Encode(data, dtype.Float16, values),
		"take 1 bytes, but the slice has 2": dtype.Decode(values, dtype.Int4, data),
		"Type(0) is not an element type":    dtype.Encode(data, 0, values),
		"Type(99) is not an element type":   dtype.Decode(values, 99, data),
		"element 1 has an imaginary part":   dtype.Decode(values, dtype.Complex64, unhex(t, "0000803f00000000 000000000000803f")),
	} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if !bytes.Equal(data, []byte{9, 9}) || !slices.Equal(values, []float32{9, 9}) {
		t.Errorf("the destinations became %v and %v", data, values)
	}
}
