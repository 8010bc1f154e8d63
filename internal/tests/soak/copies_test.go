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
	dst := found[0]
	w.note("  to %v from %v and %v", dst.buf, found[1].buf, found[2].buf)
	var copies []gpumem.Copy
	for at, count := 0, w.upTo(200); at < len(dst.want) && len(copies) < count; {
		src := pick(w, found[1:])
		size := w.upTo(min(len(dst.want)-at, len(src.want)))
		to, from := dst.slice(at, size), src.slice(w.rng.IntN(len(src.want)-size+1), size)
		copies = append(copies, gpumem.Copy{Dst: to.buf, Src: from.buf})
		copy(to.want, from.want)
		at += size + w.rng.IntN(3)
	}
	return w.do(func() error { return w.s.CopyBatch(copies) })
}

// copyRows shuffles the rows of some layers.
func copyRows(w *worker, dst, src *item) bool {
	layers, rows := w.upTo(6), w.upTo(16)
	size := min(len(dst.want), len(src.want)) / (layers * rows)
	dstRows, srcRows := w.rng.Perm(rows), w.rng.Perm(rows)
	pairs := make([]gpumem.TensorPair, layers)
	for n := range pairs {
		to, from := dst.slice(n*rows*size, rows*size), src.slice(n*rows*size, rows*size)
		pairs[n].Dst = must.Get(gpumem.AsTensor(to.buf, dtype.Uint8, rows, size))
		pairs[n].Src = must.Get(gpumem.AsTensor(from.buf, dtype.Uint8, rows, size))
		for i, row := range dstRows {
			copy(to.want[row*size:][:size], from.want[srcRows[i]*size:])
		}
	}
	opts := []gpumem.CopyOption{gpumem.WithCopyEngines()}[:w.rng.IntN(2)]
	return w.do(func() error { return w.s.CopyRows(pairs, dstRows, srcRows, opts...) })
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
