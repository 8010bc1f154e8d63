package safetensors_test

import (
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/elemtext"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/safetensors"
)

// copyCorner copies src, of the shape inner, into dst, of the shape outer.
func copyCorner(dst, src []byte, outer, inner []int) {
	if len(inner) == 1 {
		copy(dst, src)
		return
	}
	for i := range inner[0] {
		to, from := len(dst)/outer[0], len(src)/inner[0]
		copyCorner(dst[i*to:][:to], src[i*from:][:from], outer[1:], inner[1:])
	}
}

// fillsCorner loads the model's "w" into a slot full of noise, and expects only the corner to change.
func fillsCorner(r testdev.Rig, m *safetensors.Model, slot gpumem.Tensor, corner []byte, shape []int, opts ...safetensors.LoadOption) {
	r.Helper()
	want := noise(slot.Buffer().Len())
	r.Write(slot.Buffer(), want)
	r.OK(m.LoadInto(r.Ctx, r.S, safetensors.Tensors{"w": slot}, append(opts, safetensors.WithCorners())...))
	copyCorner(want, corner, slot.Shape(), shape)
	r.Holds(slot.Buffer(), want)
}

func TestCornersOfEveryRankAndWidth(t *testing.T) {
	r := testdev.NewRig(t)
	for _, c := range []struct{ inner, outer []int }{
		{[]int{4}, []int{12}}, {[]int{8, 40}, []int{16, 40}}, {[]int{40, 8}, []int{40, 16}}, {[]int{1, 4}, []int{3, 8}},
		{[]int{3, 2, 4}, []int{3, 5, 4}}, {[]int{3, 1, 4}, []int{4, 2, 8}}, {[]int{2, 4}, []int{2, 4}}, {[]int{3, 0}, []int{3, 4}},
		{[]int{2, 2, 2, 2, 2, 2, 2, 4}, []int{3, 3, 3, 3, 3, 3, 3, 8}},
	} {
		for _, elem := range []dtype.Type{dtype.Float4E2M1, dtype.Float6E2M3, dtype.Uint8, dtype.BFloat16, dtype.Int64} {
			data := noise(volume(c.inner) * elem.Bits() / 8)
			m := must.Get(read(unaligned(stored{"w", elemtext.SafetensorsName(elem), c.inner, data})))
			for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host} {
				fillsCorner(r, m, r.Tensor(kind, elem, c.outer...), data, c.inner)
			}
		}
	}
}

// The tensor is longer than a staging slot, whose end falls inside a row.
func TestPartsAreConvertedIntoCorners(t *testing.T) {
	const rows, columns, taken = 700, 1001, 901
	var part []byte
	for row := range slices.Chunk(counting(dtype.BFloat16, rows*columns), 2*columns) {
		part = append(part, row[2*3:][:2*taken]...)
	}
	everySource(t, unaligned(floats("w", dtype.Float32, rows, columns)), func(r testdev.Rig, m *safetensors.Model, source safetensors.LoadOption) {
		for _, kind := range everyKind {
			slot := must.Get(r.Tensor(kind, dtype.BFloat16, rows+2, taken+4).Slice(1, rows+1))
			fillsCorner(r, m, slot, part, []int{rows, taken}, source, safetensors.WithConversion(), everyPart(safetensors.Range(1, 3, taken)))
		}
	})
}
