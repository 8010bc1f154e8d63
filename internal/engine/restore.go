package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// Restore makes the live blocks those of an earlier Table.Blocks, as they are after a replay of the graph that had just
// been captured then. No block of the graph pool may be freed meanwhile. If it fails, nothing has changed.
func (g *GraphPool) Restore(blocks []Block) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	blocks = slices.SortedFunc(slices.Values(blocks), byAddress)
	var kept map[uintptr]*piece
	err := g.checkRestore(blocks)
	if err == nil {
		kept, err = g.freeAllBut(blocks)
	}
	if err != nil {
		return fmt.Errorf("restore a graph pool: %w", err)
	}
	var errs []error
	var last *piece
	for _, b := range blocks {
		if p := kept[b.Addr]; p != nil {
			last = p
			continue
		}
		l := g.lanes[laneKey{b.Pool, b.Stream}]
		r := l.regionOf(b.Addr)
		free := r.First
		if last != nil && last.region == r {
			free = last.block
		}
		for free.End() <= b.Addr {
			free = free.Right()
		}
		if !free.IsFree() || free.End() < b.Addr+uintptr(b.Size) {
			errs = append(errs, fmt.Errorf("restore the block at %#x: %w: another thread is freeing one there", b.Addr, core.ErrBusy))
			continue
		}
		last, b.Graphs = l.takeAt(r, free, b.Addr, b.Size), g
		errs = append(errs, g.dev.table.add(&block{Block: b, piece: last}))
	}
	return errors.Join(errs...)
}

func (g *GraphPool) checkRestore(blocks []Block) error {
	if g.closed {
		return errGraphPoolClosed
	}
	var end uintptr
	for _, b := range blocks {
		var r *region
		if l := g.lanes[laneKey{b.Pool, b.Stream}]; l != nil {
			r = l.regionOf(b.Addr)
		}
		if r == nil || b.Addr < end || b.Requested <= 0 || b.Size < b.Requested || (int(b.Addr)|b.Size)%tlsf.Unit != 0 ||
			b.Size > r.buffer.Len()-int(b.Addr-r.addr) {
			return fmt.Errorf("%w: it never had the block of %d bytes at %#x, or that overlaps another", ErrInvalid, b.Size, b.Addr)
		}
		end = b.Addr + uintptr(b.Size)
	}
	return nil
}

// freeAllBut leaves alone the live blocks that are wanted, so that they stay recorded on other streams, and makes all other
// memory free. wanted is by address.
func (g *GraphPool) freeAllBut(wanted []Block) (kept map[uintptr]*piece, err error) {
	t, kept := g.dev.table, map[uintptr]*piece{}
	var unwanted []uintptr
	g.collect()
	usedElsewhere := len(g.parked) > 0
	for _, live := range t.Blocks(func(b *Block) bool { return b.Graphs == g }) {
		b, stillLive := t.find(live.Addr)
		at, found := slices.BinarySearchFunc(wanted, live, byAddress)
		switch {
		case !stillLive:
		case found && wanted[at].Size == live.Size && wanted[at].Requested == live.Requested:
			kept[live.Addr] = b.piece
		default:
			unwanted, usedElsewhere = append(unwanted, live.Addr), usedElsewhere || b.piece.usedElsewhere.Load()
		}
	}
	if usedElsewhere { // That work must not meet the next blocks'.
		if err := g.dev.Drain(); err != nil {
			return nil, err
		}
	}
	for _, addr := range unwanted {
		if b := new(block); t.remove(addr, b) {
			g.parked = append(g.parked, b.piece)
		}
	}
	g.unpark()
	return kept, nil
}
