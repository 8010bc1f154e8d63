package soak

import (
	"bytes"
	"encoding/binary"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var copyOps = []operation{
	{name: "copy/plain", weight: 15, run: withTwo(anything, copyPlain)},
	{name: "copy/batch", weight: 8, run: copyBatch},
	{name: "copy/rows", weight: 4, run: withTwo(anything, copyRows)},
	{name: "copy/block", weight: 6, run: withTwo(anything, copyBlock)},
	{name: "copy/fill", weight: 8, run: onAPart((*worker).fill)},
	{name: "copy/fill-words", weight: 4, run: withOne(anything, fillWords)},
}

func copyPlain(w *worker, dst, src *item) bool {
	w.copy(w.matched(dst.piece, src.piece))
	return true
}

func (w *worker) fill(p piece) {
	value := byte(w.rng.Uint32())
	w.do(func() error { return p.buf.Fill(w.s, value) })
	copy(p.want, bytes.Repeat([]byte{value}, len(p.want)))
}

// aligned is the whole 8-byte words of p, of which there may be none.
func (w *worker) aligned(p piece) piece {
	var ptr uintptr
	w.do(func() (err error) { ptr, err = p.buf.Ptr(w.s); return err })
	skipped := min(int(-ptr%8), len(p.want))
	return p.slice(skipped, (len(p.want)-skipped)&^7)
}

func fillWords(w *worker, it *item) bool {
	p, value := w.aligned(w.part(it.piece)), w.rng.Uint64()
	count := len(p.want) / 8
	if count == 0 {
		return false
	}
	w.do(func() error { return gpumem.Fill(w.s, must.Get(gpumem.AsTensor(p.buf, dtype.Uint64, count)), value) })
	copy(p.want, bytes.Repeat(binary.LittleEndian.AppendUint64(nil, value), count))
	return true
}

// copyBatch scatters pieces of two items over a third.
func copyBatch(w *worker) bool {
	found := w.some(3, anything)
	if found == nil {
		return false
	}
	return w.queue(w.planBatch(w.eitherWay(), found[0], found[1:]...))
}

func copyRows(w *worker, dst, src *item) bool { return w.queue(w.planRows(w.eitherWay(), dst, src)) }

// plan is work that can be queued or captured, and what it does to the model.
type plan struct {
	call  func() error
	model func()
}

func (w *worker) queue(p plan) bool {
	p.model()
	return w.do(p.call)
}

// eitherWay insists on the copy engines half of the time.
func (w *worker) eitherWay() []gpumem.CopyOption {
	if w.chance(2) {
		return nil
	}
	w.note("  on the copy engines")
	return []gpumem.CopyOption{gpumem.WithCopyEngines()}
}

func (w *worker) planBatch(opts []gpumem.CopyOption, dst *item, sources ...*item) plan {
	for _, src := range sources {
		w.note("  a batch to %v from %v", dst.buf, src.buf)
	}
	var copies []gpumem.Copy
	var pairs [][2]piece
	for at, count := 0, w.upTo(200); at < len(dst.want) && len(copies) < count; {
		src := pick(w, sources)
		size := w.upTo(min(len(dst.want)-at, len(src.want)))
		to, from := dst.slice(at, size), src.slice(w.rng.IntN(len(src.want)-size+1), size)
		copies, pairs = append(copies, gpumem.Copy{Dst: to.buf, Src: from.buf}), append(pairs, [2]piece{to, from})
		at += size + w.rng.IntN(3)
	}
	return plan{func() error { return w.s.CopyBatchWith(copies, opts...) }, func() {
		for _, pair := range pairs {
			copy(pair[0].want, pair[1].want)
		}
	}}
}

// planRows shuffles some of the rows of some layers.
func (w *worker) planRows(opts []gpumem.CopyOption, dst, src *item) plan {
	most := min(len(dst.want), len(src.want))
	layers := w.upTo(min(most, 6))
	rows := w.upTo(min(most/layers, 200))
	size, count := most/(layers*rows), w.upTo(rows)
	if size >= 16 && w.chance(2) {
		size &^= 15 // The kernel then moves whole vectors.
	}
	w.note("  %d of %d rows of %d bytes in %d layers, to %v from %v", count, rows, size, layers, dst.buf, src.buf)
	dstRows, srcRows := w.rng.Perm(rows)[:count], w.rng.Perm(rows)[:count]
	pairs := make([]gpumem.TensorPair, layers)
	for n := range pairs {
		pairs[n].Dst = dst.slice(n*rows*size, rows*size).tensor(rows, size)
		pairs[n].Src = src.slice(n*rows*size, rows*size).tensor(rows, size)
	}
	return plan{func() error { return w.s.CopyRows(pairs, dstRows, srcRows, opts...) }, func() {
		for n := range layers {
			for i, row := range dstRows {
				copy(dst.want[(n*rows+row)*size:][:size], src.want[(n*rows+srcRows[i])*size:])
			}
		}
	}}
}

// copyBlock copies some columns between matrices of different widths.
func copyBlock(w *worker, dst, src *item) bool {
	rows := w.upTo(min(len(dst.want), len(src.want), 500))
	dstWidth, srcWidth := len(dst.want)/rows, len(src.want)/rows
	count := w.upTo(min(dstWidth, srcWidth))
	block := gpumem.Block{Dim: 1, DstStart: w.rng.IntN(dstWidth - count + 1), SrcStart: w.rng.IntN(srcWidth - count + 1), Count: count}
	w.note("  %d rows, %+v, to %v from %v", rows, block, dst.buf, src.buf)
	for row := range rows {
		copy(dst.want[row*dstWidth+block.DstStart:][:count], src.want[row*srcWidth+block.SrcStart:])
	}
	return w.do(func() error { return dst.tensor(rows, dstWidth).CopyBlock(w.s, src.tensor(rows, srcWidth), block) })
}
