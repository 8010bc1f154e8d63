package model

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
)

func init() {
	operations = append(operations,
		operation{"wait", 4, 0, (*world).waitForSome},
		operation{"wait for a free", 1, 1, (*world).waitForFree},
		operation{"grow", 4, 0, (*world).growAndShrink},
		operation{"sleep", 1, 1, (*world).sleepAndWake},
		operation{"change the limit", 1, 0, (*world).squeeze},
	)
}

func (w *world) hasPages() bool { return strings.HasPrefix(w.pool.Stats().Path, "pages") }

// atLimit is refused, for requests whose pages cannot be counted from their size.
func (w *world) atLimit(err error) bool {
	if w.pool.Stats().Limit == 0 || !errors.Is(err, gpumem.ErrOutOfMemory) {
		w.OK(err)
	}
	return err != nil
}

func (w *world) adopt(b gpumem.Buffer) {
	o := &owner{Buffer: b, memory: &memory{data: make([]byte, b.Len())}}
	w.owners = append(w.owners, o)
	w.fill(*o)
}

// waitForSome may give up, since nobody else frees.
func (w *world) waitForSome() {
	needs := []gpumem.Need{need(w.pool, w.anySize()), need(w.pool, w.anySize())}[:1+w.IntN(2)]
	for len(w.owners)+len(needs) > maxOwners {
		w.freeOne()
	}
	ctx, cancel := context.WithTimeout(w.Ctx, 3*time.Millisecond)
	defer cancel()
	got, err := gpumem.AllocWaitAll(ctx, w.anyLane().Stream, needs...)
	if errors.Is(err, context.DeadlineExceeded) || w.atLimit(err) {
		return
	}
	for _, b := range got {
		w.adopt(b)
	}
}

// waitForFree asks for the whole limit, which it must get once everything has been freed.
func (w *world) waitForFree() {
	stats := w.pool.Stats()
	if stats.Limit == 0 || stats.InUse == 0 {
		return
	}
	s := w.anyLane().Stream
	waiter := w.begin(func(ctx context.Context) ([]gpumem.Buffer, error) {
		return gpumem.AllocWaitAll(ctx, s, need(w.pool, stats.Limit))
	})
	for len(w.owners) > 0 {
		w.compareOrSample(0)
		w.drop(0)
	}
	all := waiter.succeeds()[0]
	w.OK(w.View(all, 0, w.largest).Fill(s, 0xee))
	w.Free(all)
	w.trimAll() // or one chunk would have the whole limit from here on
}

// compareOrSample leaves a read queued while there is room for its result.
func (w *world) compareOrSample(i int) {
	if len(w.want) < w.samples.Len()/4 {
		w.sample(*w.owners[i])
	} else {
		w.compare(*w.owners[i])
	}
}

// growAndShrink takes a buffer through a life of its own, beside the other owners and through a sleep.
func (w *world) growAndShrink() {
	if !w.hasPages() {
		return
	}
	b, err := w.pool.Alloc(w.anyLane().Stream, 1, gpumem.WithMaxSize(2*w.largest))
	if w.refused(err, 1) {
		return
	}
	w.adopt(b)
	o, addr := w.owners[len(w.owners)-1], w.Addr(b)
	for range 3 {
		old, size := o.Len(), 1+w.anySize()+w.anySize()%w.largest
		w.note("to %d", size)
		if size < old {
			w.compareOrSample(len(w.owners) - 1)
		}
		if o.Buffer, err = o.Resize(w.anyLane().Stream, size); w.atLimit(err) {
			continue
		}
		o.data = slices.Grow(o.data, max(size-old, 0))[:size]
		if w.Addr(o.Buffer) != addr {
			w.Fatal("it moved")
		}
		if size > old {
			w.fill(w.part(*o, old, size-old))
		}
	}
	if w.IntN(8) == 0 {
		w.napWith(nil)
	}
	w.compareOrSample(len(w.owners) - 1)
	w.drop(len(w.owners) - 1)
}

func (w *world) sleepAndWake() {
	if !w.hasPages() {
		w.Is(w.pool.Sleep(w.Ctx), errors.ErrUnsupported)
		return
	}
	w.napWith(func() {
		w.Is(w.anyOwner().Fill(w.anyLane().Stream, 0), gpumem.ErrAsleep)
		if w.IntN(2) == 0 {
			w.drop(w.IntN(len(w.owners)))
		}
	})
}

func (w *world) napWith(meanwhile func()) {
	opts := [][]gpumem.SleepOption{nil, {gpumem.WithKeptCopy()}, {gpumem.WithKeptCopy()}, {gpumem.WithDiscard()}}
	choice := w.IntN(len(opts))
	w.note("sleep %d", choice)
	w.sleep(opts[choice]...)
	if meanwhile != nil {
		meanwhile()
	}
	w.OK(w.pool.WakeWait(w.Ctx))
	if choice == len(opts)-1 {
		for _, o := range w.owners {
			w.refill(*o)
		}
	}
}

// refill covers the bytes beyond o's end too, which a Resize can bring back.
func (w *world) refill(o owner) {
	s, size := w.anyLane().Stream, o.Len()
	o.Buffer = w.resized(s, o.Buffer, min(o.Cap(), len(o.data)-o.offset))
	w.fill(o)
	w.resized(s, o.Buffer, size)
}

// squeeze lowers the limit under whatever is queued, so that the pool sheds all that it can.
func (w *world) squeeze() {
	limit := w.pool.Stats().Limit
	w.OK(w.pool.SetLimit(1 + w.IntN(w.largest)))
	if len(w.owners) > 0 {
		w.freeOne()
	}
	w.OK(w.pool.SetLimit(limit))
}
