package soak

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var streamOps = []operation{
	{name: "stream/post", weight: 12, run: withOne(lasting, post)},
	{name: "stream/collect", weight: 8, run: collect},
	{name: "stream/replace", weight: 3, run: replaceStream},
	{name: "stream/aside", weight: 6, run: withTwo(anything, freeOnTheSide)},
	{name: "stream/overtake", weight: 6, run: withTwo(anything, overtake)},
	{name: "stream/common", weight: 6, run: onACommonStream},
	{name: "stream/cancel", weight: 6, run: withOne(anything, cancelWaits)},
}

func (w *worker) newStream() *gpumem.Stream {
	return must.Get(w.dev.NewStream(gpumem.WithPriority(-w.rng.IntN(2))))
}

// stall holds s back for some milliseconds.
func (w *worker) stall(s *gpumem.Stream) {
	pause := time.Duration(1+w.rng.IntN(4)) * time.Millisecond
	if !w.onGPU {
		pause *= 8 // There it holds up no other stream, and workers take turns on few processors.
	}
	w.note("  stall for %v", pause)
	w.ok(s.Run(func([][]byte) error { time.Sleep(pause); return nil }))
}

func (w *worker) mark(s *gpumem.Stream) *gpumem.Event {
	e := must.Get(w.dev.NewEvent())
	w.ok(s.Record(e))
	return e
}

// follow orders the later work of s after an event, and closes that.
func (w *worker) follow(s *gpumem.Stream, e *gpumem.Event) {
	w.ok(s.Wait(e))
	w.ok(e.Close())
}

// aside has work queued on a short-lived stream, in the order of the worker's own.
func (w *worker) aside(work func()) {
	side := w.newStream()
	w.visit(side, work)
	w.ok(side.Close())
}

func (w *worker) visit(s *gpumem.Stream, work func()) {
	own := w.s
	w.follow(s, w.mark(own))
	w.on(s, work)
	w.follow(own, w.mark(s))
}

// on has work queued on s, with nothing to order it.
func (w *worker) on(s *gpumem.Stream, work func()) {
	own := w.s
	w.s = s
	work()
	w.s = own
}

// onACommonStream queues beside other goroutines, and shares that stream's part of each pool with them.
func onACommonStream(w *worker) (done bool) {
	w.visit(pick(w, w.common), func() {
		done = allocate(w) && pick(w, slices.Concat(copyOps, allocatorOps)).run(w)
	})
	return done
}

// parcel is an item on its way to another worker.
type parcel struct {
	*item
	ready *gpumem.Event
}

// lasting items come from an allocator whose mailbox workers look in.
func lasting(it *item) bool { return it.from.listed }

func post(w *worker, it *item) bool {
	if w.chance(3) {
		w.stall(w.s)
	}
	w.fill(w.part(it.piece))
	p := parcel{it, w.mark(w.s)}
	select {
	case it.from.mailbox <- p:
		w.forget(it)
		return true
	default:
		w.ok(p.ready.Close())
		return false
	}
}

func (w *worker) collectFrom(from *source) bool {
	select {
	case p := <-from.mailbox:
		w.note("  collect %v", p.buf)
		if w.chance(4) {
			w.ok(p.ready.Sync(w.ctx))
		}
		w.follow(w.s, p.ready)
		w.items = append(w.items, p.item)
		return true
	default:
		return false
	}
}

func collect(w *worker) bool {
	for _, i := range w.rng.Perm(len(w.sources)) {
		if w.collectFrom(w.sources[i]) {
			return true
		}
	}
	return false
}

func (w *worker) emptyMailboxes() {
	for collect(w) {
		w.tidy(0)
	}
}

// replaceStream closes the stream with its work queued and its buffers live.
func replaceStream(w *worker) bool {
	next := w.newStream()
	w.follow(next, w.mark(w.s))
	w.ok(w.s.Close())
	w.s = next
	return true
}

// freeOnTheSide allocates again while only another stream's work keeps the freed memory from being reused.
func freeOnTheSide(w *worker, witness, doomed *item) bool {
	own, from, size := w.s, doomed.from, len(doomed.want)
	w.aside(func() {
		freeWithWorkQueued(w, witness, doomed)
		w.on(own, func() {
			if from != w.outside {
				w.allocWritten(from, size)
			}
		})
	})
	return true
}

// overtake frees behind an event that it then sees to be done, and allocates on a stream that does not follow its own.
func overtake(w *worker, witness, doomed *item) bool {
	from, size := doomed.from, len(doomed.want)
	if from == w.outside {
		return false
	}
	earlier, side := w.mark(w.s), w.newStream()
	freeWithWorkQueued(w, witness, doomed)
	w.follow(side, earlier)
	w.ok(side.Sync(w.ctx))
	var next *item
	w.on(side, func() { next = w.allocWritten(from, size) })
	w.follow(w.s, w.mark(side))
	w.ok(side.Close())
	return next != nil
}

// cancelWaits gives up calls on a stalled stream, which must be done with the caller's slices when they return.
func cancelWaits(w *worker, it *item) bool {
	p := w.part(it.piece)
	w.stall(w.s)
	ctx, cancel := w.soon()
	defer cancel()
	data := bytes.Clone(p.want)
	switch w.rng.IntN(3) {
	case 0:
		return !w.ok(w.s.Sync(ctx), context.DeadlineExceeded)
	case 1: // However much of it lands, the contents stay the same.
		finished := w.do(func() error { return gpumem.Upload(ctx, w.s, p.tensor(), data) }, context.DeadlineExceeded)
		clear(data)
		return !finished
	}
	finished := w.do(func() error { return gpumem.Download(ctx, w.s, data, p.tensor()) }, context.DeadlineExceeded)
	w.scramble(data)
	after := bytes.Clone(data)
	w.ok(w.s.Sync(w.ctx))
	w.expect(bytes.Equal(data, after), "a Download wrote after it had returned")
	return !finished
}
