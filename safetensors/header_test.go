package safetensors_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/dtype"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/safetensors"
)

// entryOf is a header with one tensor, "a".
func entryOf(dtype, shape, offsets string) string {
	return fmt.Sprintf(`{"a":{"dtype":%s,"shape":%s,"data_offsets":%s}}`, dtype, shape, offsets)
}

func emptyOf(shape string) string { return entryOf(`"U8"`, shape, "[0,0]") }

const twoBytes = `{"dtype":"U8","shape":[2],"data_offsets":[0,2]}`

// oddHeaders are each followed by size bytes. TestReferenceAgreesOnOddHeaders holds the verdicts to the reference's.
var oddHeaders = []struct {
	header  string
	size    int
	refusal string
}{
	{`{}`, 0, ""},
	{" \n\t{ }\r\n ", 0, ""},
	{strings.Repeat(" ", 1000) + `{"a":` + twoBytes + `}`, 2, ""},
	{`{"":` + twoBytes + `}`, 2, ""},
	{`{"\u00e9\ud83d\ude00\/\u0000\"<é":` + twoBytes + `}`, 2, ""},
	{`{"a":{"dtype":"I8","shape":[1,1,1,1,1,1,1,1,9],"data_offsets":[7,1]},"\u0061":` + twoBytes + `}`, 2, ""},
	{`{"__metadata__":null}`, 0, ""},
	{`{"\u005f_metadata__" : {"k":"1","k":"2\n"}}`, 0, ""},
	{`{"a":{"x":[1.5,{"dtype":2}],"x":null,"DTYPE":"F32","data_offsets":[0,2],"shape":[2],"\u0064type":"\u00558"}}`, 2, ""},
	{`{"a":["U8",[2],[0,2]]}`, 2, ""},
	{entryOf(`{"U8":null}`, "[2]", "[0,2]"), 2, ""},
	{entryOf(`"F6_E2M3"`, "[2,2]", "[0,3]"), 3, ""},
	{entryOf(`"U8"`, "[1,1,1,1,1,1,1,2]", "[0,2]"), 2, ""},
	{`{"z":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},"a":` + twoBytes + `,"b":{"dtype":"U8","shape":[0],"data_offsets":[2,2]}}`, 2, ""},
	{emptyOf("[0,4294967296,4294967296]"), 0, ""},
	{emptyOf("[18446744073709551615,0]"), 0, ""},

	{``, 0, "empty"},
	{`[]`, 0, "not a safetensors file"},
	{"\ufeff{}", 0, "not a safetensors file"},
	{"{}\x00", 0, "follows the JSON"},
	{`{}{}`, 0, "follows the JSON"},
	{`{"a":` + twoBytes + `,}`, 2, "invalid JSON at byte"},
	{`{"a":` + twoBytes, 2, "invalid JSON at byte"},
	{`{"a":[}`, 0, "invalid JSON at byte"},
	{`{"\ud800":` + twoBytes + `}`, 2, "invalid JSON"},
	{"{\"\xff\":" + twoBytes + `}`, 2, "UTF-8"},
	{`{"\u001b[2J\u202e":null}`, 0, `tensor "\x1b[2J\u202e": found null where an object should be`},
	{`{"\u001b[2J":{"x":tru}}`, 0, "invalid JSON"},
	{`{"a":{"x":` + strings.Repeat("[", 20000), 0, "depth"},
	{`{"__metadata__":null,"__metadata__":{}}`, 0, "twice"},
	{`{"__metadata__":{"k":1}}`, 0, `key "k": found a number`},
	{`{"__metadata__":[]}`, 0, "found a list"},
	{`{"a":{"dtype":"U8","shape":[2]}}`, 2, "no data_offsets"},
	{`{"a":["U8",[2],[0,2],1]}`, 2, "more than"},
	{entryOf(`"U8","dtype":"U8"`, "[2]", "[0,2]"), 2, "dtype appears twice"},
	{entryOf(`"u8"`, "[2]", "[0,2]"), 2, `"u8" is not a type`},
	{entryOf(`{}`, "[2]", "[0,2]"), 2, "found an object"},
	{entryOf(`"F4"`, "[3]", "[0,2]"), 2, "inside a byte"},
	{entryOf(`"U8"`, "[3]", "[0,2]"), 2, "needs 3 bytes"},
	{entryOf(`"U8"`, "[2]", "[2,0]"), 2, "backwards"},
	{entryOf(`"U8"`, "[2]", "[1,3]"), 3, "no tensor holds"},
	{entryOf(`"U8"`, "[2]", "[0,2,2]"), 2, "has 3"},
	{entryOf(`"U8"`, "[2]", "[0,2]"), 3, "nothing after the last tensor"},
	{entryOf(`"U8"`, "[1152921504606846976]", "[0,1152921504606846976]"), 0, "truncated"},
	{entryOf(`"F32"`, "[4611686018427387904]", "[0,0]"), 0, "overflows"},
	{`{"a":` + twoBytes + `,"b":` + twoBytes + `}`, 2, "overlaps"},
	{`{"a":` + twoBytes + `,"a":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}}`, 4, "no tensor holds"},
	{emptyOf("null"), 0, "found null"},
	{emptyOf("[-0]"), 0, "whole number"},
	{emptyOf("[0.0]"), 0, "whole number"},
	{emptyOf("[0e0]"), 0, "whole number"},
	{emptyOf("[0,18446744073709551616]"), 0, "whole number"},
	{emptyOf("[4294967296,4294967296,0]"), 0, "overflows"},
}

func wantMalformed(t *testing.T, err error, text string) {
	t.Helper()
	if wantError(t, err, text); !errors.Is(err, safetensors.ErrMalformed) {
		t.Errorf("%v does not wrap ErrMalformed", err)
	}
}

func TestFailedReadIsNotMalformed(t *testing.T) {
	file := must.Get(os.Open(os.DevNull))
	must.Pass(t, file.Close())
	if _, err := safetensors.NewModel(file, 100); !errors.Is(err, os.ErrClosed) || errors.Is(err, safetensors.ErrMalformed) {
		t.Errorf("a closed file gives %v", err)
	}
}

func TestOddHeaders(t *testing.T) {
	s, a := newStream(t)
	for i, c := range oddHeaders {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			m, err := read(fileOf(c.header, noise(c.size)))
			if c.refusal != "" {
				wantMalformed(t, err, c.refusal)
				return
			}
			must.Pass(t, err)
			if len(digestsOf(t, s, a, m)) != m.Len() || m.Size() != c.size {
				t.Errorf("%s lists %d tensors of %d bytes", c.header, m.Len(), m.Size())
			}
		})
	}
}

func TestListing(t *testing.T) {
	header := `{"b":{"dtype":"F16","shape":[1,1],"data_offsets":[0,2]},"__metadata__" : {"k":"1","k":"2\n","é":""},` + emptyOf("[0,18446744073709551615,3]")[1:]
	m := must.Get(read(fileOf(header, noise(2))))
	all := slices.Collect(m.All())
	if len(all) != 2 || all[0].Name != "a" || !slices.Equal(all[0].Shape, []int{0, math.MaxInt, 3}) {
		t.Fatalf("the listing is %+v", all)
	}
	if b, ok := m.Lookup("b"); !ok || b.Size != 2 || b.Offset != int64(8+len(header)) || b.DType.String() != "float16" {
		t.Errorf("b is %+v", b)
	}
	if _, ok := m.Lookup("__metadata__"); ok || !maps.Equal(m.Metadata(), map[string]string{"k": "2\n", "é": ""}) {
		t.Errorf("the metadata is %q", m.Metadata())
	}
	s, a := newStream(t)
	if got := digestsOf(t, s, a, m)["a"].Shape; !slices.Equal(got, []uint64{0, 0, 3}) {
		t.Errorf("the empty tensor loads as %v", got)
	}
}

func TestOtherFormatsAreNamed(t *testing.T) {
	for content, want := range map[string]string{
		"":                                               "truncated: it has 0 bytes",
		"GGUF\x03\x00\x00\x00\x23\x01":                   "GGUF",
		"PK\x03\x04\x00\x00\x08\x08\x00":                 "PyTorch checkpoint",
		"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j":               "pickle",
		"\x93NUMPY\x01\x00v\x00{'descr'":                 "NumPy",
		"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03":       "gzip",
		"\ufeff\r\n<!DOCTYPE html><html>":                "HTML",
		"Entry not found":                                "error message",
		`{"error":"Invalid credentials"}`:                "error message",
		`{"weight_map": {}}`:                             "ends in .json",
		string(make([]byte, 4096)):                       "zeros",
		"some \x1b[2J other text":                        "not a safetensors file",
		"version https://git-lfs.github.com/spec/v1\r\n": "git lfs pull",
		string(binary.LittleEndian.AppendUint64(nil, 100_000_001)) + "{": "limit of 100 MB",
		string(fileOf(emptyOf("[0,1,1,1,1,1,1,1,1]"), nil)):              `tensor "a": its rank is 9`,
	} {
		_, err := read([]byte(content))
		wantMalformed(t, err, want)
	}
}

func TestEveryTruncationIsCalledThat(t *testing.T) {
	// A length of 640 starts as a pickle does.
	file := fileOf(fmt.Sprintf("%-640s", `{"a":`+twoBytes+`}`), noise(2))
	must.Get(read(file))
	for size := 8; size < len(file); size++ {
		if _, err := read(file[:size]); !errors.Is(err, io.ErrUnexpectedEOF) || !errors.Is(err, safetensors.ErrMalformed) {
			t.Fatalf("%d of %d bytes give %v", size, len(file), err)
		}
	}
}

func TestHeaderMemoryIsAFewTimesItsLength(t *testing.T) {
	const size = 256 << 10
	most := uint64(3 * size)
	if standin.Race() {
		most += size // The race detector pads short strings to 16 bytes.
	}
	repeated := func(format string) string {
		var text bytes.Buffer
		for i := 0; text.Len() < size; i++ {
			fmt.Fprintf(&text, format, i)
		}
		return text.String()
	}
	for name, header := range map[string]string{
		"tensors":  "{" + repeated(`"%x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},`) + `"__metadata__":null}`,
		"lists":    "{" + repeated(`"%x":["U8",[0],[0,0]],`) + `"__metadata__":null}`,
		"repeats":  "{" + strings.Repeat(`"":["U8",[],[0,1]],`, size/19) + `"__metadata__":null}`,
		"escapes":  "{" + repeated(`"%x":{"dtype":"U8","shape":[0],"\u0064ata_offsets":[0,0]},`) + `"__metadata__":null}`,
		"metadata": `{"__metadata__":{` + repeated(`"%x":"",`) + `"":""}}`,
		"shape":    emptyOf("[" + strings.Repeat("0,", size/2) + "0]"),
		"padding":  "{}" + strings.Repeat(" ", size),
		"name":     `{"` + strings.Repeat("n", size) + `":null}`,
	} {
		file := fileOf(header, nil)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := read(file)
		runtime.ReadMemStats(&after)
		if took := after.TotalAlloc - before.TotalAlloc; took > most || len(fmt.Sprint(err)) > 500 {
			t.Errorf("%s: a header of %d bytes took %d, and gave %.600v", name, size, took, err)
		}
	}
}

// BenchmarkLargestHeader reads a header of nearly 100 MB. It reports the memory that the model keeps, and what the same
// tensors take as plain structs.
func BenchmarkLargestHeader(b *testing.B) {
	type plainEntry struct {
		name       string
		shape      []int
		begin, end uint64
		shard      int32
		dtype      dtype.Type
	}
	liveMB := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / 1e6
	}
	var header strings.Builder
	for i := 0; header.Len() < 99_999_000; i++ {
		fmt.Fprintf(&header, `"%x":["U8",[0],[0,0]],`, i)
	}
	file := fileOf("{"+header.String()+`"__metadata__":null}`, nil)
	header.Reset()
	b.ReportAllocs()
	var m *safetensors.Model
	start := liveMB()
	for b.Loop() {
		m = must.Get(read(file))
	}
	packed := liveMB() - start
	plain := make([]plainEntry, 0, m.Len())
	for t := range m.All() {
		plain = append(plain, plainEntry{strings.Clone(t.Name), t.Shape, uint64(t.Offset), uint64(t.Offset) + uint64(t.Size), 0, t.DType})
	}
	b.ReportMetric(packed, "packed-MB")
	b.ReportMetric(liveMB()-start-packed, "plain-MB")
	runtime.KeepAlive(m)
	runtime.KeepAlive(plain)
}

func FuzzHeader(f *testing.F) {
	for _, c := range oddHeaders {
		if len(c.header) < 500 {
			f.Add(c.header, uint16(c.size), int8(0))
		}
	}
	every := must.Get(os.ReadFile("testdata/every-dtype.safetensors"))
	end := 8 + binary.LittleEndian.Uint64(every)
	f.Add(string(every[8:end]), uint16(len(every[end:])), int8(0))
	f.Fuzz(func(t *testing.T, header string, size uint16, lengthError int8) {
		file := fileOf(header, make([]byte, size))
		binary.LittleEndian.PutUint64(file, uint64(len(header)+int(lengthError)))
		m, err := read(file)
		if err != nil {
			wantError(t, err, "gpumem: ")
			return
		}
		start := 8 + len(header) + int(lengthError)
		if m.Metadata() == nil || start+m.Size() != len(file) {
			t.Fatalf("%d bytes of tensors from %d in a file of %d", m.Size(), start, len(file))
		}
		for info := range m.All() {
			bits := info.DType.Bits()
			for _, extent := range info.Shape {
				bits *= extent
			}
			if bits != 8*info.Size || info.Offset < int64(start) || info.Offset+int64(info.Size) > int64(len(file)) {
				t.Fatalf("accepted %+v in a file of %d bytes", info, len(file))
			}
		}
	})
}
