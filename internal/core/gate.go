package core

import "sync/atomic"

// gate lets a Close wait for the calls that are under way. Unlike a read lock, calls may nest.
type gate struct {
	state atomic.Int64 // twice the calls inside, plus one once shut
	empty chan struct{}
}

func (g *gate) init() { g.empty = make(chan struct{}) }

func (g *gate) enter() bool {
	for {
		state := g.state.Load()
		if state&1 != 0 {
			return false
		}
		if g.state.CompareAndSwap(state, state+2) {
			return true
		}
	}
}

func (g *gate) exit() {
	if g.state.Add(-2) == 1 {
		close(g.empty)
	}
}

// shut turns later calls away. g.empty is closed when the last earlier one has left.
func (g *gate) shut() {
	if g.state.Or(1) == 0 {
		close(g.empty)
	}
}

func (g *gate) isShut() bool { return g.state.Load()&1 != 0 }
