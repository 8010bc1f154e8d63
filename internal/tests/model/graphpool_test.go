package model

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const (
	graphRounds  = 24
	captureSteps = 48
	maxGraphs    = 4
)

// graphWorld captures random graphs, and launches them on the device and on plain slices. Like world, it orders the uses
// of one buffer, and leaves the order between buffers at the same address to the allocator.
type graphWorld struct {
	*pooled
	*rand.Rand
	streams   [laneCount]*gpumem.Stream
	event     *gpumem.Event
	graphPool *gpumem.GraphPool
	graphs    []*modelGraph
	expected  []expectation
}

// expectation is a pinned buffer that is compared at the end, since waiting for each would hide the races.
type expectation struct {
	gpumem.Buffer
	want []byte
}

// cell is a buffer and its model.
type cell struct {
	gpumem.Buffer
	data []byte
	last *gpumem.Stream // to use it in the capture
}

type modelGraph struct {
	*gpumem.Graph
	steps   []func()
	log     *cell // samples of the temporaries; it is from before the capture
	logged  int
	results []*cell
	last    *gpumem.Stream // to launch it
}

func TestGraphModel(t *testing.T) {
	for i, v := range streamPools {
		for seed := range *seeds {
			t.Run(fmt.Sprintf("%s/seed=%d", v.name, seed), func(t *testing.T) {
				(&graphWorld{pooled: newPooled(t, v), Rand: rand.New(rand.NewPCG(seed, uint64(i)))}).run() //nolint:gosec // A seeded list is the point.
			})
		}
	}
}

func (w *graphWorld) run() {
	for i := range w.streams {
		w.streams[i] = w.NewStream()
	}
	w.event, w.graphPool = must.Get(w.Dev.NewEvent()), must.Get(w.Dev.NewGraphPool())
	for range scaled(graphRounds) {
		w.graphs = append(w.graphs, w.capture())
		for range 3 {
			w.launch(w.graphs[w.IntN(len(w.graphs))])
		}
		if len(w.graphs) > maxGraphs {
			w.close(w.IntN(len(w.graphs)))
		}
		if w.IntN(6) == 0 {
			w.OK(w.graphPool.Close())
			w.graphPool = must.Get(w.Dev.NewGraphPool())
		}
		w.bystander()
	}
	for len(w.graphs) > 0 {
		w.close(0)
	}
	w.OK(w.graphPool.Close())
	w.bystander()
	w.Sync(w.streams[:]...)
	for _, e := range w.expected {
		w.OK(testkit.Compare(must.Get(e.Bytes()), e.want), e.Free())
	}
	w.trimAll()
}

func (w *graphWorld) anyStream() *gpumem.Stream { return w.streams[w.IntN(laneCount)] }

func (w *graphWorld) anySize() int {
	return sampleSize + [...]int{0, w.IntN(4 * kib), w.IntN(64 * kib), mib + w.IntN(64*kib)}[w.IntN(7)/2]
}

func (w *graphWorld) order(first, second *gpumem.Stream) {
	if first != nil && first != second {
		w.OK(first.Record(w.event), second.Wait(w.event))
	}
}

func (w *graphWorld) expectOn(s *gpumem.Stream, b gpumem.Buffer, want []byte) {
	seen := must.Get(w.Dev.Allocator(gpumem.Pinned).Alloc(nil, len(want)))
	w.OK(seen.CopyFrom(s, w.View(b, 0, len(want))))
	w.expected = append(w.expected, expectation{seen, bytes.Clone(want)})
}

// bystander checks that no graph writes to ordinary memory.
func (w *graphWorld) bystander() {
	s := w.anyStream()
	b := w.filled(s, w.anySize(), 0xee)
	w.order(w.anyStream(), s)
	w.expectOn(s, b, bytes.Repeat([]byte{0xee}, sampleSize))
	w.Free(b)
}

func (w *graphWorld) launch(g *modelGraph) {
	s := w.anyStream()
	w.order(g.last, s)
	g.last = s
	w.OK(g.Launch(s))
	for _, step := range g.steps {
		step()
	}
	for _, result := range g.results {
		w.expectOn(s, result.Buffer, result.data)
	}
	w.expectOn(s, g.log.Buffer, g.log.data[:g.logged])
}

func (w *graphWorld) close(i int) {
	g := w.graphs[i]
	w.graphs = slices.Delete(w.graphs, i, i+1)
	w.OK(g.Close(), g.log.Free())
	for _, result := range g.results {
		w.Free(result.Buffer)
	}
}

func (w *graphWorld) capture() *modelGraph {
	origin, size := w.anyStream(), captureSteps*sampleSize
	g := &modelGraph{log: &cell{Buffer: w.alloc(origin, size), data: make([]byte, size)}}
	begin := w.graphPool.Capture
	if w.IntN(4) == 0 {
		begin = (*gpumem.Stream).Capture
	}
	var err error
	g.Graph, err = begin(origin, func() error {
		c := capture{graphWorld: w, modelGraph: g, branches: []*gpumem.Stream{origin}}
		for range captureSteps {
			c.step()
		}
		for _, s := range c.branches {
			w.order(s, origin)
		}
		return nil
	})
	w.OK(err)
	return g
}

// capture is a graph in the making. Its results are the buffers that are live so far.
type capture struct {
	*graphWorld
	*modelGraph
	branches []*gpumem.Stream
}

func (c *capture) anyBranch() *gpumem.Stream { return c.branches[c.IntN(len(c.branches))] }

func (c *capture) anyCell() *cell { return c.results[c.IntN(len(c.results))] }

// use picks a branch, and orders it after the earlier uses of the cells.
func (c *capture) use(cells ...*cell) *gpumem.Stream {
	s := cells[0].last
	if s == nil || c.IntN(3) == 0 {
		s = c.anyBranch()
	}
	for _, used := range cells {
		c.order(used.last, s)
		used.last = s
	}
	return s
}

func (c *capture) step() {
	switch choice := c.IntN(10); {
	case choice < 3 || len(c.results) == 0:
		size, value := c.anySize(), byte(c.Uint32()) //nolint:gosec // Any byte will do.
		fresh := &cell{Buffer: c.alloc(c.anyBranch(), size), data: make([]byte, size)}
		c.OK(fresh.Fill(c.use(fresh), value))
		filled := bytes.Repeat([]byte{value}, size)
		c.results, c.steps = append(c.results, fresh), append(c.steps, func() { copy(fresh.data, filled) })
	case choice < 7:
		doomed := c.anyCell()
		c.copy(c.use(doomed), c.log, c.logged, doomed, sampleSize)
		c.logged += sampleSize
		c.Free(doomed.Buffer)
		c.results = slices.DeleteFunc(c.results, func(other *cell) bool { return other == doomed })
	case choice < 8:
		if dst, src := c.anyCell(), c.anyCell(); dst != src {
			size := min(dst.Len(), src.Len())
			c.copy(c.use(dst, src), dst, c.IntN(dst.Len()-size+1), src, size)
		}
	default:
		s := c.anyStream()
		if c.order(c.anyBranch(), s); !slices.Contains(c.branches, s) {
			c.branches = append(c.branches, s)
		}
	}
}

func (c *capture) copy(s *gpumem.Stream, dst *cell, to int, src *cell, size int) {
	from := c.IntN(src.Len() - size + 1)
	c.OK(c.View(dst.Buffer, to, size).CopyFrom(s, c.View(src.Buffer, from, size)))
	c.steps = append(c.steps, func() { copy(dst.data[to:], src.data[from:][:size]) })
}
