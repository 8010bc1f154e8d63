package core

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// temporary is the state of a piece that was allocated inside a capture. It comes from an arena of its branch, and if it
// is freed inside the capture it goes back there, as soon as that branch follows all the work on it.
type temporary struct {
	branch *branch
	shard  *shard
	ready  uint64 // the ticket of branch from which other branches may use it

	// Under the shard's lock, until the entry is released.
	entry     *entry // that got the piece; it may have other memory by now
	claimed   bool   // the graph's work may write it
	ended     bool   // the capture has
	lastCalls branchTickets
	reach     reach
}

// parked is a freed temporary that cannot be reused yet.
type parked struct {
	shard    *shard
	piece    pool.Piece
	lastUses branchTickets
	outside  []timeline.Mark // of work that is not in the graph
}

// takeTemporary is take for a stream that was capturing a moment ago. own is the stream's shard.
func (a *Allocator) takeTemporary(own *shard, s *Stream, size int) (memory, error) {
	on, err := s.beginCall()
	if err != nil {
		return memory{}, err
	}
	defer s.EndCall()
	if on == nil {
		return a.strategy.alloc(own, s, size)
	}
	g := on.graph
	sh, err := g.pool.shardFor(a, on)
	if err != nil {
		return memory{}, err
	}
	m, err := a.strategy.alloc(sh, nil, size)
	if err != nil {
		return memory{}, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	m.temporary = &temporary{branch: on, shard: sh, ready: on.lastFree}
	g.temporaries = append(g.temporaries, m.temporary)
	return m, nil
}

// inCapture reports whether a graph that is being captured has the address. t may be nil.
func (t *temporary) inCapture() bool { return t != nil && t.claimed && !t.ended }

// temporaryOf is nil unless a base was allocated inside g's capture. The caller holds the lock.
func (e *entry) temporaryOf(g *Graph) *temporary {
	if !e.plain && e.detail.memory.temporary != nil && e.detail.memory.temporary.branch.graph == g {
		return e.detail.memory.temporary
	}
	return nil
}

// claim reports whether a base's memory suits a use, on a branch or outside any. A temporary does not if its first use
// only reads it, or is not in its graph: the contents then come from elsewhere, and must last from one launch to the
// next. The caller holds the lock.
func (e *entry) claim(on *branch, mayWrite bool) bool {
	if e.plain || e.detail.memory.temporary == nil {
		return true
	}
	t := e.detail.memory.temporary
	t.claimed = t.claimed || mayWrite && on != nil && on.graph == t.branch.graph
	return t.claimed
}

// outlivedCaptureUnused reports whether any use of b would move it.
func (b Buffer) outlivedCaptureUnused() bool {
	base, err := b.lockOwner()
	if err != nil {
		return false
	}
	defer b.unlock()
	t := base.memory().temporary
	return t != nil && t.ended && !t.claimed
}

// leaveGraphMemory gives ordinary memory to a temporary that nothing has used yet.
func (b Buffer) leaveGraphMemory() error {
	a := b.Allocator()
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	base, err := b.lockOwner()
	if err != nil {
		return err
	}
	size := base.memory().size
	b.unlock()
	fresh, err := a.takeOrRetry(a.shared, nil, Need{Size: size})
	if err != nil {
		return err
	}
	if ref, err := b.AcquireUnordered(); err == nil {
		a.prepare(nil, fresh)
		ref.Release()
	}
	if base, err = b.lockAwake(); err != nil {
		a.free(fresh, nil)
		return err
	}
	var seen []*Allocation
	spare := fresh
	if m := &base.detail.memory; m.temporary != nil && !m.temporary.claimed {
		spare, *m = *m, fresh
		base.shard.count(&spare, -1)
		base.shard.count(m, +1)
		seen = base.reportMoved()
	}
	b.unlock()
	a.releaseSeen(seen, spare, nil)
	return nil
}

// free takes the piece back. The marks are those of its work outside the graph.
func (t *temporary) free(piece pool.Piece, marks []timeline.Mark) {
	home, g := t.branch, t.branch.graph
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.branches == nil || t.shard.alloc.gate.isShut() {
		piece.Release(marks)
		return
	}
	p := parked{t.shard, piece, t.lastCalls, slices.DeleteFunc(slices.Clone(marks), timeline.Mark.Known)}
	for index, call := range p.lastUses {
		switch on := g.branches[index]; {
		case call == 0:
		case t.reach == reachKernels && !on.stream.timeline.Lent():
			p.lastUses[index] = max(call, on.lastKernel.Load())
		case t.reach != reachCall:
			p.lastUses[index] = on.ticket()
		}
	}
	if !home.putIfFollowed(p) {
		home.parked = append(home.parked, p)
	}
}

// putIfFollowed needs Graph.mu.
func (b *branch) putIfFollowed(p parked) bool {
	if len(p.outside) > 0 {
		return false
	}
	for index, ticket := range p.lastUses {
		if index != b.index && ticket > b.follows.of(index) {
			return false
		}
	}
	b.lastFree = b.ticket()
	p.piece.Release(nil)
	return true
}

// unpark gives back the parked pieces that choose picks. It needs Graph.mu.
func (g *Graph) unpark(choose func(*shard) bool) {
	for _, b := range g.branches {
		b.parked = slices.DeleteFunc(b.parked, func(p parked) bool {
			if choose(p.shard) {
				p.piece.Release(p.outside)
			}
			return choose(p.shard)
		})
	}
}

// settleTemporaries ends the capture's reuse, and returns its branches. The temporaries that are still live are the
// graph's results, which it keeps like any buffer that it uses.
func (g *Graph) settleTemporaries() []*branch {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unpark(func(*shard) bool { return true })
	if g.foreign {
		g.noteForeignRun()
	}
	for _, t := range g.temporaries {
		sh := t.shard
		sh.Mu.Lock()
		if e := t.entry; e != nil && e.temporaryOf(g) == t && e.kept() {
			if t.ended = true; t.claimed && !sh.alloc.gate.isShut() {
				g.addKept(e)
			}
		}
		sh.Mu.Unlock()
	}
	branches := g.branches
	g.branches, g.temporaries = nil, nil
	return branches
}
