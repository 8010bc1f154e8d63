package model

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// operation is one step of the model test. To test a new feature, add its steps to operations.
type operation struct {
	name   string
	weight int
	needs  int // live owners
	run    func(*world)
}

var operations = []operation{
	{"alloc", 24, 0, (*world).allocOne},
	{"free", 20, 1, (*world).freeOne},
	{"fill", 10, 1, (*world).fillPart},
	{"upload", 3, 1, (*world).uploadPart},
	{"copy", 10, 2, (*world).copyPart},
	{"copy rows", 4, 2, (*world).copyRows},
	{"sample", 6, 1, func(w *world) { w.sample(*w.anyOwner()) }},
	{"retain", 4, 1, (*world).retain},
	{"resize", 6, 1, (*world).resize},
	{"stall", 4, 0, (*world).stallBriefly},
	{"take turns", 2, 0, (*world).takeTurn},
	{"foreign fill", 2, 1, (*world).fillThroughPtr},
	{"see", 3, 0, (*world).seeProgress},
	{"many users", 1, 1, (*world).useOnManyStreams},
	{"replace stream", 2, 0, (*world).replaceLane},
	{"trim", 2, 0, (*world).trimSome},
	{"settle", 1, 0, (*world).settle},
}

func (w *world) allocOne() {
	if len(w.owners) >= maxOwners {
		w.freeOne()
	}
	l, size := w.anyLane(), w.anySize()
	w.note("%d for %d", size, l.number)
	b, err := w.pool.Alloc(l.Stream, size)
	if w.refused(err, size) {
		return
	}
	o := &owner{Buffer: b, memory: &memory{data: make([]byte, size)}}
	if w.IntN(3) > 0 {
		o.last = l // Otherwise the first use is on any stream, with no event.
	}
	w.owners = append(w.owners, o)
	w.fill(*o)
}

// freeOne leaves a read queued, which shows if the memory is reused too soon.
func (w *world) freeOne() {
	i := w.IntN(len(w.owners))
	w.sample(*w.owners[i])
	w.drop(i)
}

func (w *world) fillPart() {
	o := w.anyOwner()
	w.fill(w.anyPart(*o, w.IntN(o.Len()+1)))
}

func (w *world) uploadPart() {
	o := w.anyOwner()
	part := w.anyPart(*o, min(o.Len(), 4*kib))
	for i := range part.model() {
		part.model()[i] = byte(w.Uint32()) //nolint:gosec // Any byte will do.
	}
	_, err := part.WriterAt(w.Ctx, w.use(o.memory)).WriteAt(part.model(), 0)
	w.OK(err)
}

func (w *world) copyPart() {
	to, from := w.anyOwner(), w.anyOwner()
	if to.memory == from.memory {
		return
	}
	size := min(to.Len(), from.Len())
	dst, src := w.anyPart(*to, size), w.anyPart(*from, size)
	w.OK(dst.CopyFrom(w.use(dst.memory, src.memory), src.Buffer))
	copy(dst.model(), src.model())
}

func (w *world) copyRows() {
	const rows = 8
	to, from := w.anyOwner(), w.anyOwner()
	size := w.IntN(min(to.Len(), from.Len())/rows + 1)
	dst, src := w.anyPart(*to, rows*size), w.anyPart(*from, rows*size)
	order, count := w.Perm(rows), 1+w.IntN(rows/2)
	dstRows, srcRows := order[:count], order[count:2*count]
	if to.memory == from.memory {
		src = dst
	}
	pair := gpumem.TensorPair{
		Dst: must.Get(gpumem.AsTensor(dst.Buffer, dtype.Uint8, rows, size)), Src: must.Get(gpumem.AsTensor(src.Buffer, dtype.Uint8, rows, size)),
	}
	opts := []gpumem.CopyOption{gpumem.WithCopyEngines()}[:w.IntN(2)]
	w.OK(w.use(dst.memory, src.memory).CopyRows([]gpumem.TensorPair{pair}, dstRows, srcRows, opts...))
	for i, row := range dstRows {
		copy(dst.model()[row*size:][:size], src.model()[srcRows[i]*size:])
	}
}

func (w *world) retain() {
	if len(w.owners) >= maxOwners {
		return
	}
	o := *w.anyOwner()
	if w.IntN(2) == 0 {
		o = w.anyPart(o, w.IntN(o.Len()+1))
	}
	var err error
	o.Buffer, err = o.Retain()
	w.OK(err)
	w.owners = append(w.owners, &o)
}

// resize uses no event: a move must order itself after every stream.
func (w *world) resize() {
	o, l, size := w.anyOwner(), w.anyLane(), w.anySize()
	w.note("%#x+%d to %d on %d", w.Addr(o.Buffer), o.Len(), size, l.number)
	moves := size > o.Cap()
	resized, err := o.Resize(l.Stream, size)
	if moves && o.partial {
		w.Is(err, gpumem.ErrNotOwner)
		return
	}
	if w.refused(err, size) {
		return
	}
	o.Buffer = resized
	if moves {
		old := len(o.data)
		o.data, o.last = append(o.data, make([]byte, size-old)...), nil
		w.fill(w.part(*o, old, size-old))
	}
}

func (w *world) stallBriefly() { w.stall(w.anyLane()) }

// stall ends by itself, so any call may wait for it.
func (w *world) stall(l *lane) {
	w.note("%d", l.number)
	w.OK(l.Run(func([][]byte) error { time.Sleep(4 * time.Millisecond); return nil }))
}

// takeTurn frees all that one stream used last behind a stall, for later requests to meet or to move.
func (w *world) takeTurn() {
	l := w.anyLane()
	w.stall(l)
	for i, o := range slices.Backward(w.owners) {
		if o.last == l {
			w.sample(*o)
			w.drop(i)
		}
	}
}

// fillThroughPtr queues work that the allocator does not see, after a Sync that would otherwise cover all the work.
func (w *world) fillThroughPtr() {
	i := w.IntN(len(w.owners))
	o := w.owners[i]
	if o.Kind() != gpumem.GPU || o.Len() == 0 {
		return
	}
	s, value := w.use(o.memory), byte(w.Uint32()) //nolint:gosec // Any byte will do.
	ptr := w.On(s).Ptr(o.Buffer)
	w.Sync(s)
	w.stall(o.last)
	w.OK((*core.Device)(w.Dev).Driver().Fill(driver.Stream(s.Handle()), ptr, uint32(value), 1, o.Len()))
	copy(o.model(), bytes.Repeat([]byte{value}, o.Len()))
	w.drop(i)
}

// seeProgress lets the allocator learn, in one of several ways, how far a stream has got.
func (w *world) seeProgress() {
	l, other := w.anyLane(), w.anyLane()
	if w.IntN(2) == 0 {
		w.OK(l.Record(l.event))
		w.stall(l)
	}
	switch w.IntN(3) {
	case 0:
		w.OK(l.event.Sync(w.Ctx))
	case 1:
		_, err := l.event.Done()
		w.OK(err)
	default:
		w.OK(other.Wait(l.event))
		w.Sync(other.Stream)
	}
}

// useOnManyStreams has a crowd of streams allocate, use one memory and close.
func (w *world) useOnManyStreams() {
	o := w.anyOwner()
	var crowd []*lane
	for range 12 {
		l := w.newLane()
		if b, err := w.pool.Alloc(l.Stream, kib); !w.refused(err, kib) {
			w.Free(b)
		}
		w.follow(l, o.memory)
		size := min(o.Len(), kib)
		w.OK(w.View(o.Buffer, 0, size).Fill(l.Stream, 0))
		clear(o.model()[:size])
		crowd = append(crowd, l)
	}
	for _, l := range crowd {
		w.closeLane(l)
	}
}

func (w *world) replaceLane() {
	i := w.IntN(laneCount)
	old := w.lanes[i]
	w.note("%d", old.number)
	w.closeLane(old)
	w.lanes[i] = w.newLane()
}

func (w *world) closeLane(l *lane) {
	w.OK(l.Record(l.event))
	w.OK(l.Close())
	l.closed, w.closed = true, append(w.closed, l.event)
}

// trimSome may give up before the streams have caught up.
func (w *world) trimSome() {
	ctx, cancel := context.WithTimeout(w.Ctx, time.Duration(w.IntN(3))*time.Millisecond)
	defer cancel()
	if _, err := w.pool.Trim(ctx, w.IntN(2)*w.largest); !errors.Is(err, context.DeadlineExceeded) {
		w.OK(err)
	}
}

// settle waits for every stream, and checks the samples and the counters.
func (w *world) settle() {
	for _, l := range w.lanes {
		w.Sync(l.Stream)
	}
	for _, event := range w.closed {
		w.OK(event.Sync(w.Ctx))
	}
	got, err := w.samples.Bytes()
	w.OK(err)
	w.same("the samples", got[:len(w.want)], w.want)

	var live []*memory
	inUse := 0
	for _, o := range w.owners {
		if !slices.Contains(live, o.memory) {
			live, inUse = append(live, o.memory), inUse+len(o.data)
		}
	}
	stats := w.pool.Stats()
	if stats.InUse != inUse || stats.Allocs-stats.Frees != int64(len(live)) {
		w.Fatalf("%d buffers hold %d bytes; the counters say %v", len(live), inUse, stats)
	}
	if stats.Strategy == gpumem.Pool {
		w.checkSegments()
	}
}
