package model

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem"
)

func init() { operations = append(operations, operation{"graph", 4, 2, (*world).graphLife}) }

// besideAGraph names the operations that need not know that a graph keeps some memory.
var besideAGraph = []string{"alloc", "free", "fill", "upload", "copy", "stall", "replace stream", "trim"}

// graphLife captures a copy through scratch memory, and launches it between other operations, which may free both ends.
func (w *world) graphLife() {
	to, from := w.anyOwner(), w.anyOwner()
	if to.memory == from.memory || w.pool.Stats().Kind == gpumem.Host {
		return
	}
	size := min(to.Len(), from.Len())
	dst, src := w.anyPart(*to, size), w.anyPart(*from, size)
	g := w.captureCopy(dst, src)
	if g == nil {
		return
	}
	for range w.IntN(4) {
		w.besideGraph()
		w.history = append(w.history, "launch")
		if w.IntN(8) == 0 {
			w.sleepUnder(g)
		}
		w.OK(g.Launch(w.use(dst.memory, src.memory)))
		copy(dst.model(), src.model())
	}
	w.OK(g.Close())
}

// captureCopy is nil if the scratch memory does not fit.
func (w *world) captureCopy(dst, src owner) *gpumem.Graph {
	s := w.anyLane().Stream
	g, err := s.Capture(func() error {
		scratch, err := w.pool.Alloc(s, src.Len())
		if errors.Is(err, gpumem.ErrCapturing) && w.pool.Stats().Strategy == gpumem.DriverPool {
			return dst.CopyFrom(s, src.Buffer)
		}
		if err != nil {
			return err
		}
		return errors.Join(scratch.CopyFrom(s, src.Buffer), dst.CopyFrom(s, scratch), scratch.Free())
	})
	if w.refused(err, src.Len()) {
		return nil
	}
	return g
}

func (w *world) besideGraph() {
	for range w.IntN(4) {
		op := operations[w.IntN(len(operations))]
		if slices.Contains(besideAGraph, op.name) && len(w.owners) >= op.needs {
			w.history = append(w.history, op.name)
			op.run(w)
		}
	}
}

func (w *world) sleepUnder(g *gpumem.Graph) {
	err := w.pool.Sleep(w.Ctx)
	if errors.Is(err, errors.ErrUnsupported) {
		return
	}
	w.OK(err)
	w.note("after a sleep")
	w.Is(g.Launch(w.anyLane().Stream), gpumem.ErrAsleep)
	w.OK(w.pool.Wake(w.Ctx))
}
