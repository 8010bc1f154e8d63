package engine

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

var errGraphPoolClosed = fmt.Errorf("the graph pool is %w", core.ErrClosed)

// GraphPool is memory that only its own blocks reuse, because graphs that were captured with it may run at any time. Unlike
// package core's, it is told of no launch and no fork, and can be put back to an earlier state.
type GraphPool struct {
	dev *Device

	mu     sync.Mutex // it is held across waits for the device
	lanes  map[laneKey]*lane
	parked []*piece // freed, but another stream has used them
	begun  int
	closed bool // written under both locks

	freeing sync.Mutex
	freed   []*piece // and not yet collected
}

type laneKey struct {
	pool   *Pool
	stream uintptr
}

// NewGraphPool takes no memory yet.
func (d *Device) NewGraphPool() *GraphPool { return &GraphPool{dev: d, lanes: map[laneKey]*lane{}} }

// Begin comes before the engine starts a capture. Until the matching End, no stream of the engine's is asked about its work.
func (g *GraphPool) Begin() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return fmt.Errorf("begin a capture: %w", errGraphPoolClosed)
	}
	// CUDA refuses to name the default stream while a blocking stream captures, so Alloc could not make this one.
	if _, err := g.dev.anyStream(); err != nil {
		return fmt.Errorf("begin a capture: %w", err)
	}
	g.collect()
	// This is the last chance to win back memory for the capture. If another is under way, it goes without.
	if len(g.parked) > 0 || g.dev.retiring.Load() {
		if err := g.dev.Drain(); err == nil {
			g.unpark()
		}
	}
	g.begun++
	g.dev.core.Fences().BeginCaptures()
	return nil
}

// End comes after the capture has ended, or failed to start.
func (g *GraphPool) End() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.begun == 0 {
		return fmt.Errorf("end a capture: %w: none has begun in this graph pool", ErrInvalid)
	}
	g.begun--
	g.dev.core.Fences().EndCaptures()
	return nil
}

func (g *GraphPool) unpark() {
	for _, p := range g.parked {
		p.lane.heap.Release(p.block)
	}
	g.parked = nil
}

// Alloc is Pool.Alloc for the graphs. It makes no call that names the stream.
func (g *GraphPool) Alloc(from *Pool, handle uintptr, size, alignment int) (uintptr, error) {
	return from.allocFor(g, handle, size, alignment)
}

func (g *GraphPool) take(b *block, alignment int) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.closed:
		return errGraphPoolClosed
	case b.Pool.dev != g.dev:
		return fmt.Errorf("%w: %w", ErrInvalid, core.OtherDeviceError("graph pool", g.dev.core, b.Pool.dev.core))
	case b.Pool.alloc.Asleep():
		return core.ErrAsleep
	}
	g.collect()
	key := laneKey{b.Pool, b.Stream}
	l := g.lanes[key]
	if l == nil {
		l = &lane{pool: b.Pool, heap: tlsf.Heap{Depth: fitDepth}}
	}
	if b.piece, err = l.take(b.Size, alignment); err != nil {
		return err
	}
	g.lanes[key], b.Addr = l, b.piece.block.Addr
	if err = g.dev.table.add(b); err != nil {
		l.heap.Release(b.piece.block)
	}
	return err
}

// free must not wait for the device, so it leaves the piece to the next holder of g.mu. Once the pool has closed, none waits.
func (g *GraphPool) free(p *piece) {
	g.freeing.Lock()
	closed := g.closed
	if !closed {
		g.freed = append(g.freed, p)
	}
	g.freeing.Unlock()
	if closed {
		g.mu.Lock()
		defer g.mu.Unlock()
		p.lane.heap.Release(p.block)
		p.lane.shrink(p.region)
	}
}

// collect needs g.mu.
func (g *GraphPool) collect() {
	g.freeing.Lock()
	defer g.freeing.Unlock()
	for _, p := range g.freed {
		if p.usedElsewhere.Load() {
			g.parked = append(g.parked, p)
		} else {
			p.lane.heap.Release(p.block)
		}
	}
	g.freed = slices.Delete(g.freed, 0, len(g.freed))
}

// Close says that the graphs will not run again. Blocks that are still live stay valid. The memory returns to its pools after
// the next wait for the whole device, but that below a live block only once the block is freed.
func (g *GraphPool) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.begun > 0 {
		return fmt.Errorf("close a graph pool: %w: end its capture first", core.ErrBusy)
	}
	g.freeing.Lock()
	g.closed = true
	g.freeing.Unlock()
	g.collect()
	g.unpark()
	for _, l := range g.lanes {
		for _, r := range slices.Clone(l.regions) {
			l.shrink(r)
		}
	}
	clear(g.lanes)
	return nil
}
