package selfcheck

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// A graph copies its input in pieces, each through a temporary of its own.
const (
	graphPieces = 8
	graphPiece  = 64 << 10
)

// graphCheck passes bytes through two graphs of one pool, on two streams that only the pool orders.
func graphCheck(w *worker) (path, detail string, err error) {
	temporaries, allocatorErr := w.newPool(gpumem.AllocatorConfig{})
	side, streamErr := w.newStream()
	pool, poolErr := w.dev.NewGraphPool()
	w.atEnd(pool.Close)
	if err := cmp.Or(allocatorErr, streamErr, poolErr); err != nil {
		return "", "", err
	}
	path = pathOf(temporaries)
	var chain [3]filled
	for i := range chain {
		if chain[i], err = w.newFilled(w.dev.Allocator(gpumem.GPU), graphPieces*graphPiece); err != nil {
			return path, "", err
		}
	}
	var graphs [2]*gpumem.Graph
	for i := range graphs {
		graphs[i], err = pool.Capture(w.s, func() error { return w.copyOnTwoBranches(side, temporaries, chain[i+1].Buffer, chain[i].Buffer) })
		if err != nil {
			return path, "", err
		}
		w.atEnd(graphs[i].Close)
	}
	for range 2 {
		want, err := w.fillRandom(chain[0].Buffer)
		if err == nil {
			err = errors.Join(graphs[0].Launch(w.s), graphs[1].Launch(side))
		}
		if err == nil {
			err = w.on(side).verify("the second graph's output", chain[2].Buffer, want)
		}
		if err != nil {
			return path, "", err
		}
	}
	kept := temporaries.Stats().InUse
	if kept > 2*graphPiece {
		return path, "", fmt.Errorf("the graphs keep %s, though each of two branches has one temporary of %s at a time",
			bytesize.Format(kept), bytesize.Format(graphPiece))
	}
	return path, fmt.Sprintf("two graphs with a fork, whose %d temporaries of %s share %s", len(graphs)*graphPieces,
		bytesize.Format(graphPiece), bytesize.Format(kept)), nil
}

func (w *worker) copyOnTwoBranches(side *gpumem.Stream, temporaries *gpumem.Allocator, dst, src gpumem.Buffer) error {
	event, err := w.dev.NewEvent()
	if err != nil {
		return err
	}
	w.atEnd(event.Close)
	if err := errors.Join(w.s.Record(event), side.Wait(event)); err != nil {
		return err
	}
	for i := range graphPieces {
		s := []*gpumem.Stream{w.s, side}[i%2]
		to, toErr := dst.Slice(i*graphPiece, graphPiece)
		from, fromErr := src.Slice(i*graphPiece, graphPiece)
		scratch, err := temporaries.Alloc(s, graphPiece)
		if err = cmp.Or(toErr, fromErr, err); err == nil {
			err = errors.Join(scratch.CopyFrom(s, from), to.CopyFrom(s, scratch), scratch.Free())
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(side.Record(event), w.s.Wait(event))
}
