package soak

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var foreignOps = []operation{
	{name: "foreign/wrap", weight: 4, run: withOne(holdable, wrap)},
	{name: "foreign/dlpack", weight: 4, run: withOne(holdable, throughDLPack), require: onLinux},
	{name: "foreign/engine", weight: 4, run: allocAsAnEngine},
	{name: "foreign/unknown-stream", weight: 2, run: withTwo(addressable, copyOnAnUnknownStream)},
}

func onLinux(*world) error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("%w: it needs Linux", errors.ErrUnsupported)
	}
	return nil
}

// holdable items may be held for long. That would keep the sleeper awake, and a guest from closing.
func holdable(it *item) bool { return it.from.listed && it.from.name != "sleeper" }

// replace frees an item in favour of another owner of the same bytes.
func (w *worker) replace(it *item, b gpumem.Buffer, want []byte) *item {
	w.free(it)
	next := w.adopt(b, w.outside)
	next.want, next.fixed = want, true
	return next
}

// wrap leaves the memory to a hold, which the wrapper's release ends.
func wrap(w *worker, it *item) bool {
	ptr, release := w.hold(it.buf)
	w.wrapped.Add(1)
	b := must.Get(w.dev.Wrap(ptr, len(it.want), gpumem.WithKind(it.buf.Kind()), gpumem.WithRelease(func() {
		release()
		w.wrapped.Add(-1)
	})))
	w.fill(w.part(w.replace(it, b, it.want).piece))
	return true
}

// throughDLPack leaves the memory to an export, which another stream imports with no event of ours between them.
func throughDLPack(w *worker, it *item) bool {
	p := w.part(it.piece)
	if w.chance(2) {
		w.stall(w.s)
	}
	w.fill(w.part(p))
	var exported dlpack.Versioned
	// The consumer's stream must outlive the deleter, so it is one that the world keeps.
	consumer := pick(w, w.common)
	w.do(func() (err error) {
		exported, err = dlpack.Export(w.ctx, w.s, p.tensor(), dlpack.WithConsumerStream(dlpack.StreamOf(consumer)))
		return err
	})
	imported := w.replace(it, must.Get(dlpack.Import(consumer, exported)).Buffer(), p.want)
	w.on(consumer, func() { w.verify(imported.piece) })
	return true
}

// allocAsAnEngine takes memory by a stream's handle, and keeps it past the engine's free.
func allocAsAnEngine(w *worker) bool {
	from := w.draw()
	engine, size := must.Get(cabi.New(from.Allocator)), w.size(from)
	defer func() { w.ok(engine.Close()) }()
	var ptr uintptr
	if !w.do(func() (err error) { ptr, err = engine.Alloc(w.s.Handle(), size, 512); return err }, gpumem.ErrOutOfMemory) || size == 0 {
		return false
	}
	it := w.adopt(must.Get(must.Get(engine.Buffer(ptr)).Retain()), from)
	it.fixed = true
	w.ok(engine.Free(ptr))
	w.write(it.piece)
	return true
}

func (w *worker) openEngine() {
	w.engines = w.enlist(2, w.newSource(gpumem.AllocatorConfig{Name: "engine's", Limit: w.limit / 2}))
	w.engine = must.Get(cabi.New(w.engines.Allocator))
}

// addressable items can be left to the driver, since they never sleep.
func addressable(it *item) bool { return onDevice(it) && holdable(it) }

// copyOnAnUnknownStream copies through an engine's block, on a stream that only the driver knows and that ends with the work
// queued. Nothing but a wait for the whole device makes that block safe for another stream.
func copyOnAnUnknownStream(w *worker, dstItem, srcItem *item) bool {
	if time.Now().Before(w.halfTime) {
		return false
	}
	dst, src := w.matched(dstItem.piece, srcItem.piece)
	own, theirs, size := driver.Stream(w.s.Handle()), must.Get(w.driver.NewStream(0)), len(src.want)
	side, event := w.newStream(), must.Get(w.driver.NewEvent(false))
	defer func() { w.ok(errors.Join(side.Close(), w.driver.DestroyEvent(event))) }()
	block, err := w.engine.Alloc(uintptr(theirs), size, 0)
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		w.ok(w.driver.DestroyStream(theirs))
		return false
	}
	to, from := must.Get(dst.buf.Ptr(w.s)), must.Get(src.buf.Ptr(w.s))
	w.ok(w.driver.Record(event, own))
	w.ok(w.driver.Wait(theirs, event))
	w.ok(w.driver.Copy(theirs, block, from, size))
	w.stall(w.s)
	w.ok(w.driver.Record(event, own))
	w.ok(w.driver.Wait(theirs, event))
	w.ok(w.driver.Copy(theirs, to, block, size))
	copy(dst.want, src.want)
	w.ok(w.driver.Record(event, theirs))
	w.ok(w.driver.Wait(own, event))
	w.ok(w.engine.Free(block))
	w.ok(w.driver.DestroyStream(theirs))
	w.on(side, func() { w.allocWritten(w.engines, size) })
	w.follow(w.s, w.mark(side))
	w.verify(dst)
	return true
}
