package streamrace

import "sync"

// Graph is operations that happen at each launch rather than when they are noted. The zero value is empty.
//
// It has branches, which are numbered from 0, the origin, and made on first mention.
type Graph struct {
	mu    sync.Mutex
	steps []step
	last  Moment // the end of the latest launch

	// Until the first launch, branches are checked against each other as streams are, with histories of their own.
	branches  []*Stream
	histories map[*Memory]*Memory
	races     []Race
}

// GraphPoint is the work that was captured on a branch by some time, and all that it follows. The zero GraphPoint is
// no work.
type GraphPoint struct{ moment Moment }

func (g *Graph) branch(index int) *Stream {
	for len(g.branches) <= index {
		g.branches = append(g.branches, &Stream{clock: clock{}, report: func(r Race) { g.races = append(g.races, r) }})
	}
	return g.branches[index]
}

func (g *Graph) history(m *Memory) *Memory {
	if g.histories == nil {
		g.histories = map[*Memory]*Memory{}
	}
	if g.histories[m] == nil {
		g.histories[m] = &Memory{Allocated: m.Allocated}
	}
	return g.histories[m]
}

// Touch is Stream.Touch for an operation that is being captured. Its races with other branches are reported at the
// first launch.
func (g *Graph) Touch(branch int, operation string, accesses ...Access) {
	steps := newSteps(operation, accesses)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.steps = append(g.steps, steps...)
	now := g.branch(branch).advance(1)
	for _, st := range steps {
		st.memory = g.history(st.memory)
		now.check(st)
	}
}

// Record is the work captured so far on a branch, and all that it follows.
func (g *Graph) Record(branch int) GraphPoint {
	g.mu.Lock()
	defer g.mu.Unlock()
	return GraphPoint{g.branch(branch).Now()}
}

// Wait orders the branch's later work after p, which is a point of the same graph.
func (g *Graph) Wait(branch int, p GraphPoint) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.branch(branch).Follow(p.moment)
}

// Launch notes all the graph's operations as one, which follows its last launch on any stream.
func (s *Stream) Launch(g *Graph) {
	if s == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	s.Follow(g.last)
	g.last = s.advance(1)
	launched := callers()
	for _, race := range g.races {
		race.Earlier.Launched, race.Earlier.StreamMade = launched, s.made
		race.Later.Launched, race.Later.StreamMade = launched, s.made
		s.report(race)
	}
	g.branches, g.histories, g.races = nil, nil, nil
	for _, st := range g.steps {
		st.Launched = launched
		g.last.check(st)
	}
}
