package selfcheck

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// So many short rows are copied by the kernel, unless the call insists on the copy engines.
const (
	rowLayers = 3
	rowCount  = 100
	rowSize   = 1031
)

// rowsCheck moves rows as a paged KV cache does: within the GPU, out to pinned memory, and back in both ways.
func rowsCheck(w *worker) (path, detail string, err error) {
	path = "a kernel, and the copy engines"
	if w.dev.Info().Backend == "host" {
		path = "the CPU"
	}
	const size = rowLayers * rowCount * rowSize
	src, err := w.newFilled(w.dev.Allocator(gpumem.GPU), size)
	if err != nil {
		return path, "", err
	}
	for _, hop := range []struct {
		to      gpumem.Kind
		engines bool
	}{{gpumem.GPU, false}, {gpumem.Pinned, false}, {gpumem.GPU, true}, {gpumem.Pinned, true}, {gpumem.GPU, false}} {
		what, opts := fmt.Sprintf("rows from %v to %v memory", src.Kind(), hop.to), []gpumem.CopyOption(nil)
		if hop.engines {
			what, opts = what+" on the copy engines", append(opts, gpumem.WithCopyEngines())
		}
		dst, err := w.newFilled(w.dev.Allocator(hop.to), size)
		if err == nil {
			err = w.shuffleRows(dst, src, opts)
		}
		if err == nil {
			err = w.verify(what, dst.Buffer, dst.want)
		}
		if err != nil {
			return path, "", err
		}
		src = dst
	}
	return path, fmt.Sprintf("%d of %d rows in %d layers, within GPU memory and to and from pinned memory", rowCount/2, rowCount, rowLayers), nil
}

// shuffleRows copies half of the rows, and does the same to dst.want.
func (w *worker) shuffleRows(dst, src filled, opts []gpumem.CopyOption) error {
	to, toErr := gpumem.AsTensor(dst.Buffer, dtype.Uint8, rowLayers, rowCount, rowSize)
	from, fromErr := gpumem.AsTensor(src.Buffer, dtype.Uint8, rowLayers, rowCount, rowSize)
	dstRows, srcRows := rand.Perm(rowCount)[:rowCount/2], rand.Perm(rowCount)[:rowCount/2]
	layers := make([]gpumem.TensorPair, rowLayers)
	for n := 0; n < rowLayers && toErr == nil && fromErr == nil; n++ {
		layers[n].Dst, toErr = to.At(n)
		layers[n].Src, fromErr = from.At(n)
		for i, row := range dstRows {
			copy(dst.want[(n*rowCount+row)*rowSize:][:rowSize], src.want[(n*rowCount+srcRows[i])*rowSize:])
		}
	}
	if err := cmp.Or(toErr, fromErr); err != nil {
		return err
	}
	return w.s.CopyRows(layers, dstRows, srcRows, opts...)
}
