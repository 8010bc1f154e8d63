package soak

import (
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var graphOps = []operation{
	{name: "graph/pool", weight: 5, run: withTwo(notHost, replayPooledGraphs)},
	{name: "graph/lists", weight: 3, run: withTwo(notHost, replayLists)},
}

// replayLists captures rows and a batch, whose lists must outlast the call, the lists of later calls, and the graph's Close.
func replayLists(w *worker, dst, src *item) bool {
	var opts []gpumem.CopyOption
	if onDevice(dst) || onDevice(src) { // Otherwise a graph needs the kernel.
		opts = w.eitherWay()
	}
	rows, batch := w.planRows(opts, dst, src), w.planBatch(opts, dst, src)
	var graph *gpumem.Graph
	capture := func() error { return errors.Join(rows.call(), batch.call()) }
	if !w.do(func() (err error) { graph, err = w.s.Capture(capture); return err }, gpumem.ErrOutOfMemory) {
		return false
	}
	for range 2 {
		w.write(src.piece)
		w.queue(w.planRows(nil, src, dst))
		w.stall(w.s)
		w.queue(plan{func() error { return graph.Launch(w.s) }, func() { rows.model(); batch.model() }})
	}
	w.ok(graph.Close())
	w.queue(w.planBatch(nil, src, dst))
	w.verify(dst.piece)
	return true
}

// replayPooledGraphs copies by way of one graph's result, which a second graph reads on another stream. Only their pool
// orders the two launches.
func replayPooledGraphs(w *worker, dstItem, srcItem *item) bool {
	dst, src := w.matched(dstItem.piece, srcItem.piece)
	from := pick(w, []*source{w.spacious, w.pressed[0], w.sleeper})
	pool, side := must.Get(w.dev.NewGraphPool()), w.newStream()
	var result gpumem.Buffer
	var graphs []*gpumem.Graph
	closeAll := func() {
		w.ok(errors.Join(result.Free(), pool.Close(), side.Close()))
		for _, g := range graphs {
			w.ok(g.Close())
		}
	}
	capture := func(queue func() error) bool {
		return w.do(func() error {
			g, err := pool.Capture(w.s, queue)
			if err == nil {
				graphs = append(graphs, g)
			}
			return err
		}, gpumem.ErrOutOfMemory)
	}
	produce := func() (err error) {
		w.ok(result.Free()) // That of an earlier try.
		if result, err = from.Alloc(w.s, len(src.want)); err != nil {
			return err
		}
		return w.copyOnTwoBranches(side, from, result, src.buf)
	}
	if !capture(produce) || !capture(func() error { return w.copyOnTwoBranches(side, from, dst.buf, result) }) {
		closeAll()
		return false
	}
	w.write(src)
	w.stall(w.s)
	w.do(func() error { return graphs[0].Launch(w.s) })
	w.do(func() error { return graphs[1].Launch(side) })
	copy(dst.want, src.want)
	done := w.mark(side)
	closeAll()
	w.allocWritten(from, len(src.want))
	w.follow(w.s, done)
	w.verify(dst)
	return true
}

// copyOnTwoBranches captures a copy in pieces. Each goes through a temporary, which either branch may allocate and use.
func (w *worker) copyOnTwoBranches(side *gpumem.Stream, from *source, dst, src gpumem.Buffer) error {
	branches := []*gpumem.Stream{w.s, side}
	w.follow(side, w.mark(w.s))
	for at, step := 0, src.Len()/4+1; at < src.Len(); at += step {
		size, s := min(step, src.Len()-at), pick(w, branches)
		scratch, err := from.Alloc(pick(w, branches), size)
		if err != nil {
			return err
		}
		err = errors.Join(scratch.CopyFrom(s, must.Get(src.Slice(at, size))), must.Get(dst.Slice(at, size)).CopyFrom(s, scratch), scratch.Free())
		if err != nil {
			return err
		}
	}
	w.follow(w.s, w.mark(side))
	return nil
}
