package gpumem

import "github.com/gpumem/gpumem/internal/core"

// GraphPool lets graphs share the memory of their temporaries, so that together they need as much as the largest. The
// graphs never run at the same time: each launch follows the earlier ones, on whatever streams.
//
// A launch may overwrite the results of the pool's other graphs, which are the buffers that were allocated inside their
// captures and outlived them. Queue the work that reads a result before the next launch, which waits for it, or have
// the graph write to a buffer from before the capture.
type GraphPool core.GraphPool

// NewGraphPool makes a pool that has no memory yet. Its captures take that from whichever allocators they use.
func (d *Device) NewGraphPool() (*GraphPool, error) {
	p, err := d.core().NewGraphPool()
	if err != nil {
		return nil, fail("new graph pool", err)
	}
	return (*GraphPool)(p), nil
}

// Capture is [Stream.Capture] with the pool's memory. It fails with [ErrBusy] during another capture of the pool.
func (p *GraphPool) Capture(s *Stream, fn func() error) (*Graph, error) {
	g, err := (*core.GraphPool)(p).Capture(s.core(), fn)
	return (*Graph)(g), fail("capture", err)
}

// BeginForeignCapture is [Stream.BeginForeignCapture] with the pool's memory. Have the library launch each graph before
// the next [ForeignGraph.Use] or [Graph.Launch] of any in the pool.
func (p *GraphPool) BeginForeignCapture(s *Stream) (*ForeignGraph, error) {
	g, err := (*core.GraphPool)(p).BeginForeignCapture(s.core())
	if err != nil {
		return nil, fail("begin foreign capture", err)
	}
	return &ForeignGraph{graph: g}, nil
}

// Close refuses later captures. The graphs go on working, and the memory returns to its allocators once they have
// closed too. It fails with [ErrBusy] during a capture of the pool. Closing again does nothing.
func (p *GraphPool) Close() error { return fail("close graph pool", (*core.GraphPool)(p).Close()) }
