package host

import (
	"cmp"
	"errors"
	"fmt"
	"maps"

	"github.com/gpumem/gpumem/internal/driver"
)

var (
	errCapturing     = errors.New("the stream is capturing a graph, which takes only copies, fills, kernels, word operations and events")
	errCapturedEvent = errors.New("the event was last recorded in a capture, and means nothing outside it; record it again")
	errOutsideEvent  = errors.New("a capturing stream can wait only for an event that was recorded in the same capture")
	errDefaultStream = errors.New("the default stream cannot capture")
)

// capture is a graph in the making.
type capture struct {
	nodes    []node
	branches []*branch // the origin first; nil once the capture has ended
	spoiled  error     // why it can give no graph
}

// branch is one stream's part in a capture.
type branch struct {
	capture *capture
	stream  *stream
	index   int
	follows frontier
	after   []int // the nodes that it has waited for since its own last one
}

// frontier holds, by branch, the index of a node. It stands for those nodes and the earlier ones of their branches.
type frontier map[int]int

func (f frontier) covers(branch, node int) bool {
	last, ok := f[branch]
	return ok && last >= node
}

// point is a Record in a capture.
type point struct {
	capture *capture
	follows frontier
}

// spoil returns cause. CUDA gives up a capture after such a mistake, so carrying on here would hide it.
func (c *capture) spoil(cause error) error {
	if c.spoiled == nil {
		c.spoiled = fmt.Errorf("an earlier call spoiled the capture: %w", cause)
	}
	return cause
}

func (c *capture) include(s *stream) {
	s.branch = &branch{capture: c, stream: s, index: len(c.branches), follows: frontier{}}
	c.branches = append(c.branches, s.branch)
}

func (c *capture) end() (*graph, error) {
	g, origin := &graph{nodes: c.nodes, branches: len(c.branches)}, c.branches[0]
	for _, b := range c.branches {
		b.stream.branch = nil
	}
	c.nodes, c.branches = nil, nil
	if c.spoiled != nil {
		return nil, c.spoiled
	}
	for i, n := range g.nodes {
		if !origin.follows.covers(n.branch, i) {
			return nil, driver.ErrUnjoined
		}
	}
	return g, nil
}

func (b *branch) add(o op) error {
	c := b.capture
	if o.code != opCopy && o.code != opFill && !o.kernel {
		return errCapturing
	}
	if c.spoiled != nil {
		return c.spoiled
	}
	o.regions = nil
	b.follows[b.index] = len(c.nodes)
	c.nodes = append(c.nodes, node{op: o, branch: b.index, after: b.after})
	b.after = nil
	return nil
}

func (b *branch) record(e *event) error {
	if err := b.capture.spoiled; err != nil {
		return err
	}
	e.latest, e.captured = nil, &point{b.capture, maps.Clone(b.follows)}
	return nil
}

// waitInCapture is Wait when the stream is capturing or the event is captured. For an ordinary event p is nil.
func (d *Device) waitInCapture(s *stream, p *point) error {
	switch {
	case s.branch != nil && (p == nil || p.capture != s.branch.capture):
		if p != nil {
			_ = p.capture.spoil(errOutsideEvent) // returned below
		}
		return s.branch.capture.spoil(errOutsideEvent)
	case p.capture.branches == nil:
		return errCapturedEvent
	case p.capture.spoiled != nil:
		return p.capture.spoiled
	case s == &d.defaultStream:
		return p.capture.spoil(errDefaultStream)
	case s.branch == nil:
		p.capture.include(s)
	}
	b := s.branch
	for branch, node := range p.follows {
		if !b.follows.covers(branch, node) {
			b.follows[branch], b.after = node, append(b.after, node)
		}
	}
	return nil
}

// BeginCapture sends the stream's later work into a graph.
func (d *Device) BeginCapture(handle driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if handle <= legacyStream {
		return errDefaultStream
	}
	s, err := d.liveStream(handle)
	if err == nil {
		new(capture).include(s)
	}
	return err
}

// AbandonCapture drops the work.
func (d *Device) AbandonCapture(handle driver.Stream) {
	if g, err := d.EndCapture(handle); err == nil {
		_ = d.DestroyGraph(g) // It fails only for a graph that it does not know.
	}
}

// EndCapture returns the graph.
func (d *Device) EndCapture(handle driver.Stream) (driver.Graph, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.stream(handle)
	switch {
	case err != nil:
		return 0, err
	case s.branch == nil:
		return 0, errors.New("the stream is not capturing")
	case s.branch.index != 0:
		return 0, s.branch.capture.spoil(errors.New("a capture must end on the stream that began it"))
	}
	g, err := s.branch.capture.end()
	if err := cmp.Or(d.usable(), err); err != nil {
		return 0, err
	}
	made := driver.Graph(d.newHandle())
	d.graphs[made] = g
	return made, nil
}
