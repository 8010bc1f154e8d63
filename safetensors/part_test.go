package safetensors_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

func everyPart(p safetensors.Part) safetensors.LoadOption {
	return safetensors.WithParts(func(safetensors.Info) safetensors.Part { return p })
}

func volume(shape []int) int {
	n := 1
	for _, extent := range shape {
		n *= extent
	}
	return n
}

// pick copies, bit by bit, the elements whose index in dim is among count from start.
func pick(data []byte, bits int, shape []int, dim, start, count int) []byte {
	picked, to, inner := []byte{}, 0, volume(shape[dim+1:])
	for element := range volume(shape) {
		if index := element / inner % shape[dim]; index < start || index >= start+count {
			continue
		}
		for from := element * bits; from < (element+1)*bits; from, to = from+1, to+1 {
			if to%8 == 0 {
				picked = append(picked, 0)
			}
			picked[to/8] |= data[from/8] >> (from % 8) & 1 << (to % 8)
		}
	}
	return picked
}

func TestPartsOfEveryDimension(t *testing.T) {
	s, a := newStream(t)
	try := func(dtype string, bits int, shape []int, dim int, counts ...int) {
		data := noise(volume(shape) * bits / 8)
		m := must.Get(read(encode(rawBytes("before", noise(3)), stored{"w", dtype, shape, data})))
		start := 0
		for rank, count := range counts {
			want, wantShape := pick(data, bits, shape, dim, start, count), slices.Clone(shape)
			wantShape[dim] = count
			for _, part := range []safetensors.Part{safetensors.Split(dim, rank, len(counts)), safetensors.Range(dim-len(shape), start, count)} {
				tensors := must.Get(m.Load(t.Context(), s, a, safetensors.WithNames("w"), everyPart(part)))
				if w := tensors["w"]; !slices.Equal(w.Shape(), wantShape) || !bytes.Equal(download(t, s, w), want) {
					t.Errorf("part %v of %s %v is %v, or has the wrong bytes", part, dtype, shape, w)
				}
				must.Pass(t, tensors.Free())
			}
			start += count
		}
	}
	for dtype, bits := range map[string]int{"F4": 4, "F6_E3M2": 6, "U8": 8, "BF16": 16, "C64": 64} {
		shape := []int{3, 4, 7}
		try(dtype, bits, shape, 0, 1, 1, 1, 0)
		try(dtype, bits, shape, 1, 2, 1, 1)
		try(dtype, bits, shape, 1, 4)
		try(dtype, bits, shape, 2, 3, 2, 2)
		try(dtype, bits, []int{12}, 0, 3, 3, 2, 2, 2)
		try(dtype, bits, []int{0, 5}, 1, 3, 2)
		try(dtype, bits, []int{0, 5}, 0, 0, 0)
	}
	// These are longer than the pieces and windows in which they are read.
	try("F4", 4, []int{4, 1_100_001}, 1, 550_001, 550_000)
	try("F6_E2M3", 6, []int{40_000, 5}, 1, 3, 2)
	try("F16", 16, []int{301, 4001}, 1, 2001, 2000)
}
