package host

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
)

var errCapturing = errors.New("the stream is capturing a graph, which takes only copies, fills and kernels")

// graph holds operations with no regions: those are found at each launch, since pages may have been replaced.
type graph struct {
	ops  []op
	last *mark // the end of the latest launch
}

func (g *graph) add(o op) error {
	if o.code != opCopy && o.code != opFill && !o.kernel {
		return errCapturing
	}
	o.regions = nil
	g.ops = append(g.ops, o)
	return nil
}

// BeginCapture sends the stream's later work into a graph.
func (d *Device) BeginCapture(handle driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if handle <= legacyStream {
		return errors.New("the default stream cannot capture")
	}
	s, err := d.liveStream(handle)
	if err == nil {
		s.capture = new(graph)
	}
	return err
}

// EndCapture returns the graph.
func (d *Device) EndCapture(handle driver.Stream) (driver.Graph, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.stream(handle)
	if err != nil {
		return 0, err
	}
	g := s.capture
	if g == nil {
		return 0, errors.New("the stream is not capturing")
	}
	s.capture = nil
	if err := d.usable(); err != nil {
		return 0, err
	}
	made := driver.Graph(d.newHandle())
	d.graphs[made] = g
	return made, nil
}

// LaunchGraph queues all of the graph's operations or none.
func (d *Device) LaunchGraph(gh driver.Graph, sh driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.liveStream(sh)
	if err != nil {
		return err
	}
	g, err := lookup(d.graphs, "graph", gh)
	if err != nil {
		return err
	}
	ops := slices.Clone(g.ops)
	for i := range ops {
		if err := d.bind(&ops[i]); err != nil {
			return fmt.Errorf("a graph's %s: %w", ops[i].code, err)
		}
	}
	if g.last != nil && !isClosed(g.last.reached) {
		d.enqueue(s, op{code: opWait, mark: g.last})
	}
	g.last = &mark{reached: make(chan struct{})}
	for _, o := range append(ops, op{code: opRecord, mark: g.last}) {
		d.enqueue(s, o)
	}
	return nil
}

// DestroyGraph ends the handle.
func (d *Device) DestroyGraph(handle driver.Graph) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, err := lookup(d.graphs, "graph", handle)
	delete(d.graphs, handle)
	return err
}
