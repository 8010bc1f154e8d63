package host

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// graph holds operations with no regions: those are found at each launch, since pages may have been replaced.
type graph struct {
	nodes    []node // in the order of their capture
	branches int
	last     *mark // the end of the latest launch
}

// node is an operation that follows the earlier ones of its branch, and some of other branches.
type node struct {
	op     op
	branch int
	after  []int // indexes of nodes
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
	ops := make([]op, len(g.nodes))
	for i := range ops {
		ops[i] = g.nodes[i].op
		if err := d.bind(&ops[i]); err != nil {
			return fmt.Errorf("a graph's %s: %w", ops[i].code, err)
		}
	}
	d.follow(s, g.last)
	d.enqueueBranches(s, g, ops)
	g.last = d.markEnd(s)
	return nil
}

// enqueueBranches runs the origin on s and each other branch on a hidden stream, so that a missing dependency shows.
// The ops are those of the graph's nodes, with their regions.
func (d *Device) enqueueBranches(s *stream, g *graph, ops []op) {
	streams := []*stream{s}
	for range g.branches - 1 {
		hidden := new(stream)
		d.follow(hidden, d.markEnd(s))
		streams = append(streams, hidden)
	}
	awaited := map[int]*mark{}
	for _, n := range g.nodes {
		for _, earlier := range n.after {
			awaited[earlier] = nil
		}
	}
	for i, n := range g.nodes {
		on := streams[n.branch]
		for _, earlier := range n.after {
			d.follow(on, awaited[earlier])
		}
		d.enqueue(on, ops[i])
		if _, ok := awaited[i]; ok {
			awaited[i] = d.markEnd(on)
		}
	}
	for _, hidden := range streams[1:] {
		d.follow(s, d.markEnd(hidden))
	}
}

// DestroyGraph ends the handle.
func (d *Device) DestroyGraph(handle driver.Graph) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, err := lookup(d.graphs, "graph", handle)
	delete(d.graphs, handle)
	return err
}
