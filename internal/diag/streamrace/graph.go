package streamrace

import "sync"

// Graph is operations that happen at each launch rather than when they are noted. The zero value is empty.
type Graph struct {
	mu    sync.Mutex
	steps []step
	last  Moment // the end of the latest launch
}

// Touch is Stream.Touch for an operation that is being captured.
func (g *Graph) Touch(operation string, accesses ...Access) {
	steps := newSteps(operation, accesses)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.steps = append(g.steps, steps...)
}

// Launch notes all the graph's operations, which follow those of its last launch on any stream.
func (s *Stream) Launch(g *Graph) {
	if s == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	s.Follow(g.last)
	g.last = s.advance(1)
	launched := callers()
	for _, st := range g.steps {
		st.Launched = launched
		g.last.check(st)
	}
}
