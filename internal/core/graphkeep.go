package core

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// keep makes the graph a keeper of a base on which the caller has a ref. Like a Hold it stops a move, but not Sleep or Close.
func (g *Graph) keep(base *entry) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	a := base.shard.alloc
	if a.inGraphs.Store(true); a.gate.isShut() {
		return a.errClosed() // Its revokeGraphs may have come by already.
	}
	base.shard.Mu.Lock()
	defer base.shard.Mu.Unlock()
	g.addKept(base)
	return nil
}

// addKept needs g.mu and the lock of the base's shard.
func (g *Graph) addKept(base *entry) {
	if g.isKept[base] {
		return
	}
	if g.isKept == nil {
		g.isKept = map[*entry]bool{}
	}
	g.kept, g.isKept[base] = append(g.kept, base), true
	d := base.expand()
	d.keepers++
	d.holds++
	d.graphs++
}

func (e *entry) unkeep() {
	e.shard.Mu.Lock()
	e.detail.keepers--
	e.detail.holds--
	e.detail.graphs--
	e.unlockAndRelease()
}

// Resident is something besides memory that a graph's work needs, such as the module of a kernel.
type Resident interface {
	Retain()
	Release()
	// NoteLaunch says that work which needs it is being queued on s.
	NoteLaunch(s *Stream)
}

// KeepResident retains r until the graph is closed.
func (g *Graph) KeepResident(r Resident) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !slices.Contains(g.residents, r) {
		g.residents = append(g.residents, r)
		r.Retain()
	}
}

// acquireAll notes s on all that the graph keeps, and lists what s must wait for first. It returns the refs that it has taken,
// even if it fails.
func (g *Graph) acquireAll(s *Stream) (acquired []*entry, ready []timeline.Mark, err error) {
	acquired, err = g.refAll(func(base *entry) {
		if m := base.noteUse(s); !m.Known() && !slices.Contains(ready, m) {
			ready = append(ready, m)
		}
	})
	if err != nil {
		return acquired, nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.residents {
		m.NoteLaunch(s)
	}
	return acquired, ready, nil
}

// refAll takes a ref on each base that the graph keeps, whose owners may all have freed it, and visits it under its lock.
// It returns the refs that it has taken, even if it fails.
func (g *Graph) refAll(visit func(*entry)) (acquired []*entry, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.broken != nil {
		return nil, g.broken
	}
	for i, base := range g.kept {
		base.shard.Mu.Lock()
		if err = base.shard.alloc.errIfUnmapped(); err == nil {
			base.refs++
			visit(base)
		}
		base.shard.Mu.Unlock()
		if err != nil {
			return g.kept[:i], err
		}
	}
	return g.kept, nil
}

func (a *Allocator) errIfUnmapped() error {
	switch {
	case a.gate.isShut():
		return errClosedUnderGraph(a)
	case a.asleep.Load():
		return fmt.Errorf("it uses memory of %v: %w", a, ErrAsleep)
	}
	return nil
}

// releaseAfterLaunch ends a ref from acquireAll.
func (g *Graph) releaseAfterLaunch(base *entry, s *Stream) {
	base.shard.Mu.Lock()
	if base.noteQueued(s); g.foreign {
		base.widenReach(reachFree)
	}
	if order := base.launchOrder(); order != g.pool.order { // It may be the result of another pool's graph.
		order.noteUse(s, base.reach())
	}
	base.refs--
	base.unlockAndRelease()
}

func errClosedUnderGraph(a *Allocator) error {
	return fmt.Errorf("it uses memory that is gone, so capture it again: %w", a.errClosed())
}

// revokeGraphs takes a shut allocator's memory from the graphs that keep it, which can never be launched again.
func (a *Allocator) revokeGraphs() {
	if !a.inGraphs.Load() {
		return
	}
	for _, g := range keys(&a.dev.mu, &a.dev.graphs) {
		for _, base := range g.dropEntriesOf(a) {
			base.unkeep()
		}
	}
}

func (g *Graph) dropEntriesOf(a *Allocator) (lost []*entry) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unpark(func(sh *shard) bool { return sh.alloc == a })
	var rest []*entry
	for _, base := range g.kept {
		if base.shard.alloc == a {
			lost = append(lost, base)
			delete(g.isKept, base)
		} else {
			rest = append(rest, base)
		}
	}
	if lost != nil {
		g.kept, g.broken = rest, errClosedUnderGraph(a)
	}
	return lost
}
