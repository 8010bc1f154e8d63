package soak

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

const mostItems = 4

// piece is a buffer or a view, and what it holds once the queued work has run. A view shares its owner's want.
type piece struct {
	buf  gpumem.Buffer
	want []byte
}

// item is a piece that its worker must free.
type item struct {
	piece
	from         *source
	fixed        bool // it cannot be resized
	growsInPlace bool
}

func (p piece) slice(offset, size int) piece {
	return piece{must.Get(p.buf.Slice(offset, size)), p.want[offset : offset+size]}
}

// tensor is bytes in the given shape, by default flat.
func (p piece) tensor(dims ...int) gpumem.Tensor {
	if dims == nil {
		dims = []int{len(p.want)}
	}
	return must.Get(gpumem.AsTensor(p.buf, dtype.Uint8, dims...))
}

// window is a view of size bytes from anywhere in p.
func (w *worker) window(p piece, size int) piece {
	offset := w.rng.IntN(len(p.want) - size + 1)
	w.note("  bytes %d+%d of %v", offset, size, p.buf)
	return p.slice(offset, size)
}

// part is all of p or some of it.
func (w *worker) part(p piece) piece {
	if w.chance(3) {
		return w.window(p, len(p.want))
	}
	return w.window(p, w.upTo(len(p.want)))
}

// matched is views of one length.
func (w *worker) matched(dst, src piece) (piece, piece) {
	size := min(len(dst.want), len(src.want))
	if w.chance(3) {
		size = w.upTo(size)
	}
	return w.window(dst, size), w.window(src, size)
}

func (w *worker) scramble(data []byte) {
	for rest, noise := data, w.noise[w.rng.IntN(len(w.noise)):]; len(rest) > 0; noise = w.noise {
		rest = rest[copy(rest, noise):]
	}
}

// write gives p new contents.
func (w *worker) write(p piece) {
	w.scramble(p.want)
	w.upload(p)
}

func (w *worker) upload(p piece) {
	w.do(func() error { return gpumem.Upload(w.ctx, w.s, p.tensor(), p.want) })
}

func (w *worker) copy(dst, src piece) {
	w.do(func() error { return dst.buf.CopyFrom(w.s, src.buf) })
	copy(dst.want, src.want)
}

func (w *worker) verify(p piece) {
	w.note("  verify %v", p.buf)
	got := make([]byte, len(p.want))
	w.do(func() error { return gpumem.Download(w.ctx, w.s, got, p.tensor()) })
	w.ok(w.compare(got, p.want))
}

func (w *world) compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		w.verified.Add(int64(len(want)))
		return nil
	}
	if len(got) != len(want) {
		return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
	}
	var first, last, count int
	for i := range got {
		if got[i] != want[i] {
			if last, count = i, count+1; count == 1 {
				first = i
			}
		}
	}
	end := min(first+16, len(got))
	return fmt.Errorf("WRONG BYTES: %d of %d, from %d to %d: got %x, want %x", count, len(got), first, last, got[first:end], want[first:end])
}

// adopt makes an item of a new buffer, whose contents are still to be set.
func (w *worker) adopt(b gpumem.Buffer, from *source) *item {
	w.note("  new %v from %s", b, from.name)
	from.users.Add(1)
	it := &item{piece: piece{b, make([]byte, b.Len())}, from: from}
	w.items = append(w.items, it)
	return it
}

// forget takes an item off the worker's list.
func (w *worker) forget(it *item) {
	w.items = slices.DeleteFunc(w.items, func(other *item) bool { return other == it })
}

// free does not wait for the item's work.
func (w *worker) free(it *item) {
	w.note("  free %v", it.buf)
	w.forget(it)
	w.ok(it.buf.Free())
	w.leaving = append(w.leaving, it.from)
}

// tidy verifies and frees items until only keep are left.
func (w *worker) tidy(keep int) {
	for len(w.items) > keep {
		it := pick(w, w.items)
		w.verify(it.piece)
		w.free(it)
	}
	for _, from := range w.leaving {
		w.letGo(from)
	}
	w.leaving = nil
}

// some finds or makes count different items that suit, or is nil if memory is short.
func (w *worker) some(count int, suits func(*item) bool) []*item {
	for range count + 4 {
		found := slices.DeleteFunc(slices.Clone(w.items), func(it *item) bool { return !suits(it) })
		if len(found) >= count {
			w.rng.Shuffle(len(found), func(i, j int) { found[i], found[j] = found[j], found[i] })
			return found[:count]
		}
		allocate(w)
	}
	return nil
}

func anything(*item) bool { return true }

func onDevice(it *item) bool { return it.buf.Kind() == gpumem.GPU }

func notHost(it *item) bool { return it.buf.Kind() != gpumem.Host }

// withOne and withTwo make operations on items that suit.
func withOne(suits func(*item) bool, run func(*worker, *item) bool) func(*worker) bool {
	return func(w *worker) bool {
		found := w.some(1, suits)
		return found != nil && run(w, found[0])
	}
}

func withTwo(suits func(*item) bool, run func(w *worker, dst, src *item) bool) func(*worker) bool {
	return func(w *worker) bool {
		found := w.some(2, suits)
		return found != nil && run(w, found[0], found[1])
	}
}

// onAPart makes an operation on some of any item.
func onAPart(run func(*worker, piece)) func(*worker) bool {
	return withOne(anything, func(w *worker, it *item) bool {
		run(w, w.part(it.piece))
		return true
	})
}
