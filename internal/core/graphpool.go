package core

import (
	"errors"
	"fmt"
	"maps"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

var (
	errNoGraphPool     = errors.New("the graph pool is nil; get one from Device.NewGraphPool")
	errGraphPoolClosed = fmt.Errorf("the graph pool is %w", ErrClosed)
)

// GraphPool is the memory for the temporaries of some graphs. A graph that is captured in none has one of its own,
// which closes when the capture ends.
type GraphPool struct {
	_ [0]func() // The root's type must not promise to be comparable.

	dev   *Device
	order *launchOrder // nil for the pool of one graph, whose launches the driver orders

	mu        lockrank.Mutex[lockrank.GraphPool]
	shards    map[*Allocator]branchShards
	keeper    *Graph // keeps the shards' anchors for later captures; it has no work
	capturing bool
	closed    bool
}

// branchShards gives each branch, by index, memory of its own, so that branches need not wait for each other.
type branchShards map[int]*shard

// graphShard is what a shard has while its memory is that of graphs. It is under the shard's lock.
type graphShard struct {
	// anchor is an entry with no memory, that stands for all the arena's. Graphs keep it and launches use it, like any
	// buffer, so Sleep and Close know of them. Its release gives the arena's memory back.
	anchor *entry
	order  *launchOrder
	// The bytes in use of the arena, now and at most. The shard's count also has buffers that have moved out of it.
	live, peak int
	taken      int // live, rounded
}

// launchOrder is nil unless a pool's graphs may overwrite a base. The caller holds the lock.
func (e *entry) launchOrder() *launchOrder {
	if !e.plain && e.detail.slot != nil {
		return e.detail.slot.order
	}
	if e.shard.graphs == nil || e.plain || e.detail.memory.temporary == nil {
		return nil
	}
	return e.shard.graphs.order
}

// NewGraphPool takes no memory yet.
func (d *Device) NewGraphPool() (*GraphPool, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	return &GraphPool{dev: d, order: new(launchOrder)}, d.latch.Err()
}

func (p *GraphPool) check(s *Stream) error {
	if p == nil || p.dev == nil {
		return errNoGraphPool
	}
	if err := s.Check(); err != nil {
		return err
	}
	if p.dev != s.dev {
		return OtherDeviceError("graph pool", p.dev, s.dev)
	}
	return nil
}

// Capture is Stream.Capture with the pool's memory.
func (p *GraphPool) Capture(s *Stream, fn func() error) (*Graph, error) {
	if err := p.check(s); err != nil {
		return nil, err
	}
	return s.capture(p, fn)
}

// BeginForeignCapture is Stream.BeginForeignCapture with the pool's memory.
func (p *GraphPool) BeginForeignCapture(s *Stream) (*Graph, error) {
	if err := p.check(s); err != nil {
		return nil, err
	}
	return s.beginForeignCapture(p)
}

func (p *GraphPool) beginCapture(s *Stream, foreign bool) error {
	if foreign { // Another library may run some of the work that it was to capture.
		if err := p.order.followAll(s); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return errGraphPoolClosed
	case p.capturing:
		return fmt.Errorf("%w: another capture is using the graph pool", ErrBusy)
	}
	p.capturing = true
	return nil
}

// endCapture takes the streams on which some of the captured work may have run.
func (p *GraphPool) endCapture(ran []*Stream) {
	for _, s := range ran {
		p.order.noteUse(s, reachFree)
	}
	p.mu.Lock()
	p.capturing = false
	p.mu.Unlock()
	if p.order == nil {
		_ = p.Close() // It fails only during a capture.
	}
}

// shardFor finds or makes the shard for a branch's temporaries, and has the branch's graph keep it.
func (p *GraphPool) shardFor(a *Allocator, on *branch) (*shard, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.keeper == nil {
		p.keeper, p.shards = &Graph{dev: p.dev}, map[*Allocator]branchShards{}
		p.dev.addGraph(p.keeper)
	}
	if p.shards[a] == nil {
		maps.DeleteFunc(p.shards, func(other *Allocator, _ branchShards) bool { return other.Closed() })
		p.shards[a] = branchShards{}
	}
	sh := p.shards[a][on.index]
	if sh == nil {
		anchor := a.newGraphShard(p.order)
		err := p.keeper.keep(anchor)
		Ref{base: anchor}.Release()
		if err != nil {
			return nil, err
		}
		sh = anchor.shard
		p.shards[a][on.index] = sh
	}
	return sh, on.graph.keep(sh.graphs.anchor)
}

// Close lets each part of the memory go when the graphs that use it have closed.
func (p *GraphPool) Close() error {
	if p == nil || p.dev == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.capturing {
		return fmt.Errorf("%w: a capture is using the graph pool; end it first", ErrBusy)
	}
	for a, shards := range p.shards {
		if a.gate.enter() {
			for _, sh := range shards {
				a.cacher().Seal(&sh.Arena)
			}
			a.exit()
		}
	}
	if p.keeper != nil {
		p.keeper.shut()
	}
	p.shards, p.keeper, p.closed = nil, nil, true
	return nil
}

// newGraphShard returns the shard's anchor, with a ref.
func (a *Allocator) newGraphShard(order *launchOrder) *entry {
	sh := a.newShard()
	a.cacher().AttachGraph(&sh.Arena)
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	anchor := sh.newEntry()
	anchor.resetDetail().memory.anchors, anchor.refs = sh, 1
	sh.graphs = &graphShard{anchor: anchor, order: order}
	return anchor
}

func (e *entry) isAnchor() bool { return !e.plain && e.detail.memory.anchors != nil }

// noteForeignRun has the anchors of a foreign graph's memory cover the work that its capture may have run. It needs
// Graph.mu.
func (g *Graph) noteForeignRun() {
	for _, base := range g.kept {
		base.shard.Mu.Lock()
		if base.isAnchor() {
			for _, b := range g.branches {
				base.noteUse(b.stream)
			}
			base.widenReach(reachFree)
		}
		base.shard.Mu.Unlock()
	}
}

// dissolve is the release of a graph shard's anchor.
func (sh *shard) dissolve(launches []timeline.Mark) {
	sh.Mu.Lock()
	sh.graphs = nil
	sh.Mu.Unlock()
	sh.alloc.cacher().Dissolve(&sh.Arena, launches)
	sh.alloc.addOrphan(sh)
}
