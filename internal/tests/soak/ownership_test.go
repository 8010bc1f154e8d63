package soak

import (
	"fmt"
	"runtime"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var ownershipOps = []operation{
	{name: "ownership/retain", weight: 6, run: withOne(anything, retain)},
	{name: "ownership/hold", weight: 4, run: withTwo(resizable, hold)},
	{name: "ownership/resize", weight: 10, run: withOne(resizable, resize)},
	{name: "ownership/contend", weight: 3, run: withOne(resizable, contend)},
	{name: "ownership/grow-in-place", weight: 4, run: growInPlace, require: feature(gpumem.FeatureVirtualMemory)},
}

func resizable(it *item) bool { return !it.fixed }

// retain has a view outlive the owner that it came from.
func retain(w *worker, it *item) bool {
	view, old := w.part(it.piece), it.buf
	w.refuses(view.buf.Free, gpumem.ErrNotOwner)
	it.piece, it.fixed = piece{must.Get(view.buf.Retain()), view.want}, true
	w.ok(old.Free())
	w.refuses(func() error { return view.buf.Fill(w.s, 0) }, gpumem.ErrFreed)
	return true
}

func (w *worker) hold(b gpumem.Buffer) (ptr uintptr, release func()) {
	w.do(func() (err error) { release, err = b.Hold(); return err })
	return must.Get(b.Ptr(w.s)), release
}

// hold reads memory by its address after the Free, which the hold has put off.
func hold(w *worker, witness, held *item) bool {
	ptr, release := w.hold(held.buf)
	if !held.growsInPlace {
		w.refuses(func() error { _, err := held.buf.Resize(w.s, held.buf.Cap()+1); return err }, gpumem.ErrBusy)
	}
	raw := piece{must.Get(w.dev.Wrap(ptr, len(held.want), gpumem.WithKind(held.buf.Kind()))), held.want}
	w.free(held)
	allocate(w)
	w.copy(w.matched(witness.piece, raw))
	w.ok(raw.buf.Free())
	w.ok(w.s.Sync(w.ctx))
	release()
	return true
}

// resizeTo gives new bytes contents too.
func (w *worker) resizeTo(it *item, size int) bool {
	w.note("  resize %v to %d", it.buf, size)
	// ErrBusy is for an export or a wrapper whose work has not finished.
	if !w.do(func() (err error) { it.buf, err = it.buf.Resize(w.s, size); return err }, gpumem.ErrOutOfMemory, gpumem.ErrBusy) {
		return false
	}
	kept := min(size, len(it.want))
	it.want = append(it.want[:kept], make([]byte, size-kept)...)
	if kept < size {
		w.write(it.slice(kept, size-kept))
	}
	return true
}

// resize mostly moves, and a view from before must follow.
func resize(w *worker, it *item) bool {
	if w.chance(4) {
		w.stall(w.s)
		w.fill(w.part(it.piece))
	}
	size, capacity := w.size(it.from), it.buf.Cap()
	view := w.part(it.slice(0, min(size, len(it.want))))
	if !w.resizeTo(it, size) {
		return false
	}
	if w.chance(2) {
		w.verify(view)
	}
	return size > capacity
}

func growInPlace(w *worker) bool {
	from := w.draw()
	if !from.paged {
		from = w.pressed[0]
	}
	most := 2 * from.largest
	it := w.alloc(from, w.size(from), gpumem.WithMaxSize(most))
	if it == nil {
		return false
	}
	it.growsInPlace = true
	w.write(it.piece)
	address := func() (ptr uintptr) {
		w.do(func() (err error) { ptr, err = it.buf.Ptr(w.s); return err })
		return ptr
	}
	before, resized := address(), false
	for range 3 {
		w.fill(w.part(it.piece))
		resized = w.resizeTo(it, 1+w.rng.IntN(most)) || resized
		w.expect(address() == before, "%v has moved", it.buf)
	}
	return resized
}

// contend moves a buffer while other goroutines, each an owner of one stripe, work on it on streams of their own.
func contend(w *worker, it *item) bool {
	const stripes = 3
	size, moved := len(it.want), false
	if size < stripes || it.growsInPlace {
		return false
	}
	var others sync.WaitGroup
	for i := range stripes {
		other := w.newWorker(fmt.Sprint(w.name, ", stripe ", i), w.rng.Uint64())
		stripe := it.slice(i*(size/stripes), size/stripes)
		stripe.buf, other.s = must.Get(stripe.buf.Retain()), w.newStream()
		w.follow(other.s, w.mark(w.s))
		others.Go(func() {
			_ = other.guard(func() { // It has been reported.
				for range 4 {
					if other.chance(3) {
						other.stall(other.s)
					}
					other.write(other.part(stripe))
					other.fill(other.part(stripe))
					runtime.Gosched()
				}
				other.verify(stripe)
				other.ok(stripe.buf.Free())
				other.leave()
			})
		})
	}
	for range 3 {
		runtime.Gosched()
		grown := it.buf.Cap() + w.upTo(kib)
		moved = w.do(func() (err error) { it.buf, err = it.buf.Resize(w.s, grown); return err }, gpumem.ErrOutOfMemory, gpumem.ErrBusy) || moved
	}
	others.Wait()
	return w.resizeTo(it, size) && moved
}
