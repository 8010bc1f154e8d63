package faults

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
)

func forkInAGraphPool(r *session) {
	const size = 4 * kib
	pool, side, event := must(r.Dev.NewGraphPool()), r.NewStream(), must(r.Dev.NewEvent())
	r.atEnd(pool.Close)
	alloc := func(s *gpumem.Stream, size int) gpumem.Buffer {
		b := must(s.Alloc(size))
		r.atEnd(func() error { _ = b.Free(); return nil }) // The script frees it too, if it gets that far.
		return b
	}
	order := func(first, second *gpumem.Stream) {
		check(first.Record(event))
		check(second.Wait(event))
	}
	capture := func(script func()) *gpumem.Graph {
		g := must(pool.Capture(r.S, func() error { return attempt(script) }))
		r.atEnd(g.Close)
		return g
	}

	out := r.tensor(size).Buffer()
	var in, result gpumem.Buffer
	first := capture(func() {
		order(r.S, side)
		old := alloc(r.S, size)
		check(errors.Join(old.Fill(r.S, 1), old.Free()))
		in = alloc(r.S, size)
		reused, own := alloc(r.S, size), alloc(side, 3*mib)
		check(reused.CopyFrom(side, in))
		check(r.View(own, mib, size).CopyFrom(side, reused))
		check(reused.Free())
		order(side, r.S)
		result = alloc(r.S, size)
		check(result.CopyFrom(r.S, r.View(own, mib, size)))
		check(own.Free())
	})
	second := capture(func() {
		b := alloc(r.S, size)
		check(b.CopyFrom(r.S, result))
		check(out.CopyFrom(r.S, b))
		check(b.Free())
	})
	check(in.Fill(r.S, 7))
	check(first.Launch(r.S))
	check(second.Launch(side))
	check(errors.Join(first.Close(), second.Close(), pool.Close()))
	check(r.holds(side, out, same(7, size)))
}

// capture gives the graph to the session.
func (r *session) capture(script func()) *gpumem.Graph {
	g := must(r.S.Capture(func() error { return attempt(script) }))
	r.atEnd(g.Close)
	return g
}

func listsInAGraph(r *session) {
	const rows, size = 40, 33
	src, middle, dst := r.tensor(rows, size), r.tensorIn(r.Dev.Allocator(gpumem.Pinned), rows, size), r.tensor(rows, size)
	forward, backward := make([]int, rows), make([]int, rows)
	var copies []gpumem.Copy
	for i := range rows {
		forward[i], backward[i] = i, rows-1-i
		copies = append(copies, gpumem.Copy{Dst: must(dst.At(i)).Buffer(), Src: must(middle.At(rows - 1 - i)).Buffer()})
	}
	g := r.capture(func() {
		check(r.S.CopyRows([]gpumem.TensorPair{{Dst: middle, Src: src}}, forward, backward))
		check(r.S.CopyBatch(copies))
	})
	want := r.scribble(src)
	check(errors.Join(g.Launch(r.S), g.Close()))
	check(r.holds(r.S, dst.Buffer(), want))
}

func TestSweepListsInAGraph(t *testing.T) { sweepWithTheStandIn(t, listsInAGraph) }

func TestSweepForkInAGraphPool(t *testing.T) { sweepWithTheStandIn(t, forkInAGraphPool) }
