package soak

import (
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

var safetensorsOps = []operation{
	{name: "safetensors/round-trip", weight: 2, run: withTwo(anything, saveAndLoad)},
}

// saveAndLoad loads one tensor into new memory, and some columns of the other back over their item.
func saveAndLoad(w *worker, flatItem, matrixItem *item) bool {
	flat, rows := w.part(flatItem.piece), w.upTo(min(len(matrixItem.want), 100))
	width := len(matrixItem.want) / rows
	path := filepath.Join(w.folder, w.name+".safetensors")
	tensors := map[string]gpumem.Tensor{"flat": flat.tensor(), "matrix": matrixItem.tensor(rows, width)}
	w.do(func() error { return safetensors.Save(w.ctx, w.s, path, tensors) })
	defer os.Remove(path)
	model := must.Get(safetensors.Open(path))
	defer model.Close()

	count := w.upTo(width)
	start := w.rng.IntN(width - count + 1)
	w.note("  columns %d+%d of %d rows of %v", start, count, rows, matrixItem.buf)
	columns := safetensors.WithParts(func(safetensors.Info) safetensors.Part { return safetensors.Range(1, start, count) })
	w.do(func() error {
		return model.LoadInto(w.ctx, w.s, map[string]gpumem.Tensor{"matrix": matrixItem.tensor(rows, count)}, columns)
	})
	for row := range rows {
		copy(matrixItem.want[row*count:][:count], matrixItem.want[row*width+start:])
	}

	from := pick(w, w.pressed)
	loaded, err := model.Load(w.ctx, w.s, from.Allocator, safetensors.WithNames("flat"))
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	copy(w.adopt(loaded["flat"].Buffer(), from).want, flat.want)
	return true
}
