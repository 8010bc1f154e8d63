package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
)

// graphPart has a communicator watch the launches of one graph that holds its work. NCCL itself orders them among the
// communicator's other calls, and frees nothing that they use until the graph is destroyed.
type graphPart struct {
	comm  *Comm
	graph *core.Graph

	launching *work // between BeforeLaunch and Launched, under the communicator's turn

	// Under the communicator's mu.
	registrations []*Registration // those that the captured calls could use
	foreign       *foreignLaunches
}

// foreignLaunches is the stream on which another library was last about to launch a graph. It does not say when it has,
// so all the stream's work counts as the communicator's until the graph moves to another stream or is closed.
type foreignLaunches struct {
	line *timeline.Timeline

	// For the watcher alone.
	awaited timeline.Mark
	since   time.Time
}

// capture puts the calls that queue makes into g, which s is capturing. The caller holds c.sem.
func (c *Comm) capture(ctx context.Context, g *core.Graph, s *core.Stream, queue func(stream uintptr) error) error {
	if c.lib.RegistersInGraphs {
		return fmt.Errorf("%w: in a graph NCCL would register the buffers by itself, which goes wrong on a pool's pages; unset $%s, and use Register",
			errors.ErrUnsupported, libnccl.GraphRegisterVariable)
	}
	return s.Timeline().Queue(func(stream driver.Stream) error {
		if capturing, err := c.dev.Driver().Capturing(stream); !capturing {
			return cmp.Or(err, errors.New("the stream has a ForeignGraph, but the other library is not capturing; call this inside its capture, or after End"))
		}
		if err := c.join(g); err != nil {
			return err
		}
		return c.inGroup(ctx, func() error { return queue(uintptr(stream)) })
	})
}

// join notes a graph before NCCL sees it. The caller holds c.sem.
func (c *Comm) join(g *core.Graph) error {
	p := core.Join(g, c, func() *graphPart { return &graphPart{comm: c, graph: g} })
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.noMoreGraphs {
		return cmp.Or(c.err, errClosed)
	}
	c.lib.NoteCapture()
	if !slices.Contains(c.graphs, p) {
		c.graphs = append(c.graphs, p)
	}
	for _, r := range c.registrations {
		if !slices.Contains(p.registrations, r) {
			p.registrations = append(p.registrations, r)
		}
	}
	return nil
}

// BeforeLaunch does not take c.sem: a launch can block behind work that only an abort, which needs it, would end.
func (p *graphPart) BeforeLaunch(s *core.Stream, _ bool) error {
	const operation = "work in the graph"
	c := p.comm
	err := c.check()
	if err == nil {
		err = c.takeTurn(context.Background())
	}
	if err != nil {
		return wrap(operation, err)
	}
	if p.launching, err = c.begin(context.Background(), s.Timeline()); err != nil {
		c.endTurn()
	}
	return wrap(operation, err)
}

func (p *graphPart) Launched(_ *core.Stream, err error) {
	c, w := p.comm, p.launching
	defer c.endTurn()
	c.mu.Lock()
	var end timeline.Mark
	if err == nil && !p.graph.Foreign() {
		end = c.handOver(w)
	} else {
		c.pending = slices.DeleteFunc(c.pending, func(other *work) bool { return other == w })
		if err == nil && (p.foreign == nil || p.foreign.line != w.line) {
			end = p.endForeignLaunches()
			p.foreign = &foreignLaunches{line: w.line}
			c.wakeWatcher()
		}
	}
	c.mu.Unlock()
	end.Fence()
}

func (p *graphPart) AfterLaunch() error { return nil }

func (p *graphPart) GraphClosed() {
	c := p.comm
	c.mu.Lock()
	end := p.endForeignLaunches()
	c.graphs = slices.DeleteFunc(c.graphs, func(other *graphPart) bool { return other == p })
	c.mu.Unlock()
	end.Fence()
}

// endForeignLaunches makes ordinary work of the launches that the other library has queued by now, and returns the mark
// of their end. The caller holds the communicator's mu.
func (p *graphPart) endForeignLaunches() timeline.Mark {
	c, launches := p.comm, p.foreign
	if p.foreign = nil; launches == nil || c.err != nil {
		return timeline.Mark{}
	}
	w := &work{ctx: context.Background(), line: launches.line}
	c.pending = append(c.pending, w)
	return c.handOver(w)
}

// allForeignLaunches needs c.mu.
func (c *Comm) allForeignLaunches() (all []*foreignLaunches) {
	for _, p := range c.graphs {
		if p.foreign != nil {
			all = append(all, p.foreign)
		}
	}
	return all
}

// stalledFor is how long the stream has been seen not to get past one moment.
func (f *foreignLaunches) stalledFor() time.Duration {
	if f.awaited.Poll() {
		f.awaited, f.since = f.line.Now(), time.Now()
	}
	return time.Since(f.since)
}

// refuseIfGraphsOpen is for a communicator that is closing or aborted: NCCL would wait for them. Once it has returned
// nil, no graph can join.
func (c *Comm) refuseIfGraphsOpen() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.graphs) > 0 {
		return fmt.Errorf("%w: the communicator's work is in %s; close each Graph and ForeignGraph, and destroy the other library's graphs, first",
			gpumem.ErrBusy, display.Count(len(c.graphs), "open graph"))
	}
	c.noMoreGraphs = true
	return nil
}

// closeWithDevice closes the graphs first, which the device would do too late. Only another library can destroy its own.
func (c *Comm) closeWithDevice() error {
	c.mu.Lock()
	parts := slices.Clone(c.graphs)
	c.mu.Unlock()
	for _, p := range parts {
		if !p.graph.Foreign() {
			_ = p.graph.Close() // If it stays open, Close says so.
		}
	}
	return c.Close(context.Background())
}

// refuseIfCaptured keeps a registration for the graphs that may have NCCL's mappings of it among their arguments.
func (r *Registration) refuseIfCaptured() error {
	c := r.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	if slices.ContainsFunc(c.graphs, func(p *graphPart) bool { return slices.Contains(p.registrations, r) }) {
		return fmt.Errorf("%w: a graph that captured the communicator's work while the buffer was registered is open; close it first", gpumem.ErrBusy)
	}
	return nil
}
