package core

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
)

var errCaptureEnded = errors.New("the event was last recorded inside a capture, which has ended; Record it again")

// branch is one stream's part of a capture. Like a timeline, it names its moments by tickets: a ticket is the number of
// the next event that is recorded there.
type branch struct {
	graph  *Graph
	stream *Stream
	index  int // 0 for the stream that the capture began on

	recorded   atomic.Uint64
	lastKernel atomic.Uint64 // a ticket

	// Under Graph.mu.
	follows  branchTickets
	lastFree uint64   // the ticket at which its arenas last got a piece back
	parked   []parked // pieces of its arenas that are free, but whose work on other branches it does not follow yet
}

// branchTickets has a ticket for each branch, by index. Those beyond its end are 0.
type branchTickets []uint64

func (t branchTickets) of(index int) uint64 {
	if index < len(t) {
		return t[index]
	}
	return 0
}

func (t *branchTickets) raise(index int, ticket uint64) {
	*t = append(*t, make([]uint64, max(index+1-len(*t), 0))...)
	(*t)[index] = max((*t)[index], ticket)
}

// capturePoint is what an event that was recorded inside a capture stands for.
type capturePoint struct {
	graph   *Graph
	tickets branchTickets
	races   streamrace.GraphPoint
}

func (b *branch) ticket() uint64 { return b.recorded.Load() + 1 }

// record is called during a call on any branch of the capture.
func (b *branch) record(event driver.Event) (*capturePoint, error) {
	g := b.graph
	g.mu.Lock()
	p := &capturePoint{graph: g, tickets: slices.Clone(b.follows)}
	p.tickets.raise(b.index, b.recorded.Add(1))
	g.mu.Unlock()
	if b.stream.races != nil {
		p.races = g.races.Record(b.index)
	}
	return p, b.stream.timeline.Queue(func(handle driver.Stream) error { return g.dev.drv.Record(event, handle) })
}

func (b *branch) wait(event driver.Event, p *capturePoint) error {
	g := b.graph
	if err := b.stream.timeline.Queue(func(handle driver.Stream) error { return g.dev.drv.Wait(handle, event) }); err != nil {
		return err
	}
	if b.stream.races != nil {
		g.races.Wait(b.index, p.races)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for index, ticket := range p.tickets {
		b.follows.raise(index, ticket)
	}
	b.parked = slices.DeleteFunc(b.parked, b.putIfFollowed)
	return nil
}

// follow orders b's later work after a ticket of another branch, unless it is already. The race checker is not told,
// since users cannot count on it.
func (b *branch) follow(other *branch, ticket uint64) error { return b.followAs(other, ticket, false) }

// followAs is follow with a choice of whether the race checker is told.
func (b *branch) followAs(other *branch, ticket uint64, promised bool) error {
	g := b.graph
	g.mu.Lock()
	follows := b == other || b.follows.of(other.index) >= ticket
	g.mu.Unlock()
	if follows {
		return nil
	}
	event, err := g.dev.drv.NewEvent(false)
	if err != nil {
		return err
	}
	defer g.dev.releases.Do(func() error { return g.dev.drv.DestroyEvent(event) })
	p, err := other.record(event)
	if err != nil {
		return err
	}
	if !promised {
		p.races = streamrace.GraphPoint{}
	}
	return b.wait(event, p)
}

// waitInCapture is Wait for an event that was recorded inside a capture. A stream that is not yet part of that joins it.
func (s *Stream) waitInCapture(event driver.Event, p *capturePoint) error {
	g := p.graph
	if g.dev != s.dev {
		return OtherDeviceError("capture that the event was recorded in", g.dev, s.dev)
	}
	g.driverCall.Lock() // It keeps the capture from ending.
	defer g.driverCall.Unlock()
	switch on := s.branch.Load(); {
	case g.source.Load() == nil:
		return errCaptureEnded
	case on == nil:
		if g.foreign {
			if err := g.pool.order.followAll(s); err != nil {
				return err
			}
		}
		return g.addBranch(s, func(b *branch) error { return b.wait(event, p) })
	case on.graph == g:
		return on.wait(event, p)
	}
	return fmt.Errorf("%w, and the event was recorded in another capture", ErrCapturing)
}

// useAndUnlock is the captured half of Acquire. The caller has locked a base's shard and taken a ref.
func (b *branch) useAndUnlock(base *entry) error {
	t := base.temporaryOf(b.graph)
	if t == nil && b.graph.foreign { // Another library may run some of the work that it was to capture.
		base.noteUse(b.stream)
		base.widenReach(reachFree)
	}
	acquirer, ready := base.noteSlotUse(b)
	base.shard.Mu.Unlock()
	if t == nil {
		return cmp.Or(b.graph.keep(base), b.followAs(acquirer, ready, true))
	}
	return b.follow(t.branch, t.ready)
}

// endUse needs the lock of the base's shard.
func (b *branch) endUse(base *entry) {
	if t := base.temporaryOf(b.graph); t != nil {
		t.lastCalls.raise(b.index, b.ticket())
		t.reach = base.reach()
	}
}
