package model

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

var seeds = flag.Uint64("seeds", 1, "how many operation lists the model test runs on each allocator")

const (
	modelSteps = 300
	laneCount  = 3
	maxOwners  = 12
	sampleSize = 512
)

// world runs operations on an allocator and on plain slices. It orders the uses of one memory with events, as a
// user must, and leaves the order between one memory and the next at the same address to the allocator.
type world struct {
	*pooled
	*rand.Rand
	largest int // request

	lanes  [laneCount]*lane
	closed []*gpumem.Event // the ends of the lanes that were replaced
	owners []*owner

	// Samples are copied out in stream order and compared later, since waiting for each would hide the races.
	samples gpumem.Buffer
	want    []byte
	history []string
}

type lane struct {
	*gpumem.Stream
	event  *gpumem.Event
	closed bool
	number int
}

// memory is the model of one allocation.
type memory struct {
	data []byte
	last *lane // to use it; nil before the first
}

// owner is a handle and the part of a memory that it should show.
type owner struct {
	gpumem.Buffer
	*memory
	offset  int
	partial bool // a retained view, which cannot grow
}

func (o owner) model() []byte { return o.data[o.offset:][:o.Len()] }

func TestModel(t *testing.T) {
	list := append(slices.Clone(variants),
		variant{name: "large-pages", config: config{PageSize: 2 * page}},
		variant{name: "paged-reserve", config: config{Reserve: 8 * mib}},
		variant{name: "chunked-reserve", config: config{Reserve: 8 * mib, ChunkSize: mib}})
	for i, v := range list {
		largest, limit := 3*mib, 16*mib
		switch {
		case v.Kind != gpumem.GPU:
			largest, limit = 512*kib, 4*mib
		case v.Strategy == gpumem.DriverPool:
			limit = 64 * mib // the driver reserves 32 MiB at a time
		}
		for _, limit := range []int{0, limit} {
			for seed := range *seeds {
				t.Run(fmt.Sprintf("%s/limit=%d/seed=%d", v.name, limit/mib, seed), func(t *testing.T) {
					random := rand.New(rand.NewPCG(seed, uint64(i+limit))) //nolint:gosec // A seeded list is the point.
					(&world{pooled: newPooled(t, v.limited(limit)), Rand: random, largest: largest}).run()
				})
			}
		}
	}
}

func (w *world) run() {
	defer func() {
		if w.Failed() {
			w.Log(strings.Join(w.history, "\n"))
		}
	}()
	var err error
	w.samples, err = w.Dev.Allocator(gpumem.Pinned).Alloc(nil, 3*sampleSize*(modelSteps+maxOwners))
	w.OK(err)
	for i := range w.lanes {
		w.lanes[i] = w.newLane()
	}
	var deck []operation
	for _, op := range operations {
		deck = append(deck, slices.Repeat([]operation{op}, op.weight)...)
	}
	for range scaled(modelSteps) {
		if op := deck[w.IntN(len(deck))]; len(w.owners) >= op.needs {
			w.history = append(w.history, op.name)
			op.run(w)
		}
		if stats := w.pool.Stats(); stats.Limit > 0 && stats.PeakReserved > stats.Limit {
			w.Fatalf("past the limit: %v", stats)
		}
	}
	w.settle()
	for len(w.owners) > 0 {
		w.compare(*w.owners[0])
		w.drop(0)
	}
	w.Free(w.samples)
	w.trimAll()
}

func (w *world) note(format string, args ...any) {
	w.history[len(w.history)-1] += " " + fmt.Sprintf(format, args...)
}

func (w *world) newLane() *lane {
	event, err := w.Dev.NewEvent()
	w.OK(err)
	return &lane{Stream: w.NewStream(), event: event, number: len(w.history) + slices.Index(w.lanes[:], nil)}
}

func (w *world) anyLane() *lane { return w.lanes[w.IntN(laneCount)] }

func (w *world) anyOwner() *owner { return w.owners[w.IntN(len(w.owners))] }

func (w *world) anySize() int {
	return [...]int{w.IntN(600), w.IntN(w.largest / 8), w.IntN(w.largest), w.largest / 3 * w.IntN(4)}[w.IntN(4)]
}

func (w *world) part(o owner, offset, size int) owner {
	return owner{w.View(o.Buffer, offset, size), o.memory, o.offset + offset, true}
}

func (w *world) anyPart(o owner, size int) owner { return w.part(o, w.IntN(o.Len()-size+1), size) }

// use picks a stream, most often the first memory's last, and orders it after the memories' earlier uses.
func (w *world) use(memories ...*memory) *gpumem.Stream {
	l := memories[0].last
	if l == nil || l.closed || w.IntN(4) == 0 {
		l = w.anyLane()
	}
	for _, m := range memories {
		w.follow(l, m)
	}
	w.note("on %d", l.number)
	return l.Stream
}

func (w *world) follow(l *lane, m *memory) {
	if m.last != nil && m.last != l {
		if !m.last.closed {
			w.OK(m.last.Record(m.last.event))
		}
		w.OK(l.Wait(m.last.event))
	}
	m.last = l
}

func (w *world) fill(o owner) {
	value := byte(w.Uint32()) //nolint:gosec // Any byte will do.
	w.OK(o.Fill(w.use(o.memory), value))
	w.note("%#x+%d=%d", w.Addr(o.Buffer), o.Len(), value)
	data := o.model()
	for done := copy(data, []byte{value}); done < len(data); {
		done += copy(data[done:], data[:done])
	}
}

// sample copies out both ends of o and a piece between.
func (w *world) sample(o owner) {
	s, size := w.use(o.memory), min(sampleSize, o.Len())
	w.note("sample %#x+%d to %d", w.Addr(o.Buffer), o.Len(), len(w.want))
	for _, piece := range []owner{w.part(o, 0, size), w.anyPart(o, size), w.part(o, o.Len()-size, size)} {
		w.OK(w.View(w.samples, len(w.want), size).CopyFrom(s, piece.Buffer))
		w.want = append(w.want, piece.model()...)
	}
}

func (w *world) compare(o owner) {
	if o.Len() > 0 {
		got := make([]byte, o.Len())
		_, err := o.ReaderAt(w.Ctx, w.use(o.memory)).ReadAt(got, 0)
		w.OK(err)
		w.same("a buffer", got, o.model())
	}
}

func (w *world) same(what string, got, want []byte) {
	if bytes.Equal(got, want) {
		return
	}
	for i := range want {
		if got[i] != want[i] {
			w.Fatalf("byte %d of %s is %d, want %d", i, what, got[i], want[i])
		}
	}
}

func (w *world) drop(i int) {
	o := w.owners[i]
	w.owners = slices.Delete(w.owners, i, i+1)
	w.Free(o.Buffer)
	w.Is(o.Free(), gpumem.ErrFreed)
	w.Is(o.Fill(w.lanes[0].Stream, 0), gpumem.ErrFreed)
}

// refused reports whether a request ran out of memory. A paged pool may do that only when live pages do not fit.
func (w *world) refused(err error, size int) bool {
	stats := w.pool.Stats()
	if stats.Limit == 0 || !errors.Is(err, gpumem.ErrOutOfMemory) {
		w.OK(err)
		return false
	}
	w.note("refused")
	if stats.Path == "pages of "+bytesize.Format(page) {
		// A block can start anywhere in its first page.
		if live := w.checkSegments(); (live+(size+page-1)/page+1)*page <= stats.Limit {
			w.Fatalf("live blocks touch only %d pages: %v", live, err)
		}
	}
	return true
}
