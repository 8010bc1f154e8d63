package soak

import (
	"bytes"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var transferOps = []operation{
	{name: "transfer/upload", weight: 15, run: onAPart((*worker).write)},
	{name: "transfer/download", weight: 15, run: onAPart((*worker).verify)},
	{name: "transfer/io", weight: 6, run: withOne(anything, throughIO)},
	{name: "transfer/huge", weight: 1, run: transferHuge},
}

func throughIO(w *worker, it *item) bool {
	stretch := func() (offset int64, want []byte) {
		size := w.upTo(len(it.want))
		at := w.rng.IntN(len(it.want) - size + 1)
		return int64(at), it.want[at : at+size]
	}
	offset, want := stretch()
	w.scramble(want)
	w.do(func() error { _, err := it.buf.WriterAt(w.ctx, w.s).WriteAt(want, offset); return err })

	offset, want = stretch()
	w.scramble(want)
	view := it.slice(int(offset), len(want))
	w.do(func() error { return view.buf.UploadFrom(w.ctx, w.s, bytes.NewReader(it.want), offset) })

	offset, want = stretch()
	got := make([]byte, len(want))
	w.do(func() error { _, err := it.buf.ReaderAt(w.ctx, w.s).ReadAt(got, offset); return err })
	return w.ok(w.compare(got, want))
}

// transferHuge is large enough for wide pages, and for several goroutines to stage it.
func transferHuge(w *worker) bool {
	if !w.hugeTurn.TryLock() {
		return false
	}
	defer w.hugeTurn.Unlock()
	size := w.large + w.rng.IntN((w.huge-w.large)>>w.rng.IntN(3))
	it := w.alloc(w.spacious, size)
	if it == nil {
		return false
	}
	w.write(it.piece)
	w.copy(w.matched(it.slice(0, size/2), it.slice(size/2, size/2)))
	w.fill(w.part(it.piece))
	w.verify(it.piece)
	w.free(it)
	if w.onGPU { // Each stream would come to keep this much.
		must.Get(w.dev.Allocator(gpumem.GPU).Trim(w.ctx, 2*w.huge))
	}
	return true
}
