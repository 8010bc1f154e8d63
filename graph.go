package gpumem

import "github.com/gpumem/gpumem/internal/core"

// Graph is work that [Stream.Capture] has recorded. Until it is closed, the memory that it touches is neither moved
// nor given to a buffer outside the graph and its [GraphPool], even if its buffers are freed, and its kernels stay loaded.
type Graph core.Graph

// Capture records the work that fn queues on s, and runs none of it. fn may allocate and free, copy and fill all but
// [Host] memory, launch kernels, and give [Stream.Handle] to other libraries, provided that it calls [Buffer.Ptr] for
// their addresses itself: that is how the graph learns what to keep.
//
// [GPU] memory from a [Pool] that fn allocates and frees is reused later in the capture. A buffer that fn allocates and
// does not free is a result, which a launch may overwrite at any point, so allocate inputs before the capture.
//
// fn may fork to other streams with [Stream.Record] and [Stream.Wait], and must join them back to s before it returns.
//
// Transfers, Sync, Run, Close, a Wait for an event from outside the capture, a Resize that moves and a [DriverPool]'s
// Alloc fail on the capturing streams with [ErrCapturing]. Other streams work as usual. Work that another goroutine
// queues on s goes into the graph too.
//
// If fn fails or panics, the capture ends and there is no graph.
func (s *Stream) Capture(fn func() error) (*Graph, error) {
	g, err := s.core().Capture(fn)
	return (*Graph)(g), fail("capture", err)
}

// Launch queues the graph's work on any stream of its device. Launches of one graph, or of the graphs of one
// [GraphPool], run one after another, but other streams' work on the graph's inputs is yours to order. It fails with
// [ErrAsleep] while an allocator that the graph uses sleeps, and with [ErrClosed] once one has closed.
func (g *Graph) Launch(s *Stream) error {
	return fail("launch graph", (*core.Graph)(g).Launch(s.core()))
}

// Close returns without waiting: queued launches still run, and memory that only the graph kept is reused after
// them. Closing again does nothing.
func (g *Graph) Close() error { return fail("close graph", (*core.Graph)(g).Close()) }

// ForeignGraph keeps memory and kernels, as a [Graph] does, for a graph that another library captures and launches.
type ForeignGraph struct {
	_     [0]func()
	graph *core.Graph
}

func (g *ForeignGraph) core() *core.Graph {
	if g == nil {
		return nil
	}
	return g.graph
}

// BeginForeignCapture announces that another library is about to capture on s. Call it before that capture begins,
// and [ForeignGraph.End] after it has ended. In between, s behaves as inside [Stream.Capture], and all work that is
// queued on it must go into the library's graph.
func (s *Stream) BeginForeignCapture() (*ForeignGraph, error) {
	g, err := s.core().BeginForeignCapture()
	if err != nil {
		return nil, fail("begin foreign capture", err)
	}
	return &ForeignGraph{graph: g}, nil
}

// End returns the stream to ordinary use. It fails with [ErrCapturing] while the library is still capturing.
func (g *ForeignGraph) End() error {
	return fail("end foreign capture", g.core().EndForeignCapture())
}

// Use does for all the graph's memory what [Buffer.Ptr] does for one buffer. Call it before each launch on s, and do
// not launch if it fails; its errors are those of [Graph.Launch].
func (g *ForeignGraph) Use(s *Stream) error {
	return fail("use foreign graph", g.core().Launch(s.core()))
}

// Close is End and then [Graph.Close]. The library must not launch its graph afterwards.
func (g *ForeignGraph) Close() error { return fail("close foreign graph", g.core().Close()) }
