package pool

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var seeds = flag.Uint64("seeds", 2, "how many operation lists the model test runs on each pool")

// model runs random operations on streams that move only when it says so. It touches no memory: it notes which bytes of
// which pages each stream's unfinished work would, and holds every new piece against that.
type model struct {
	*fixture
	*rand.Rand
	lanes   []*lane // the first openLanes are open
	live    []*owned
	touches []touch
}

const openLanes = 4

type lane struct {
	line   *timeline.Timeline
	arena  *Arena
	gates  []gate // that are still shut, oldest first
	opened int
}

// gate holds back a stream's later work.
type gate struct {
	open   chan struct{}
	before timeline.Mark // as of an event just ahead of it
}

// run is bytes at one address of one page, or of a chunk if page is nil.
type run struct {
	page       *page
	addr       uintptr
	from, size int
}

func (r run) overlaps(other run) bool {
	return r.page == other.page && r.from < other.from+other.size && other.from < r.from+r.size
}

// touch is work that runs once its lane has opened so many gates.
type touch struct {
	run
	lane   *lane
	gates  int
	ticket uint64
}

type owned struct {
	Piece
	runs  []run
	marks []timeline.Mark
}

func TestModel(t *testing.T) {
	for _, pageSize := range []int{onePage, 0} {
		for _, limit := range []int{0, 12 * onePage} {
			for seed := range *seeds {
				t.Run(fmt.Sprintf("page=%d/limit=%d/seed=%d", pageSize, limit, seed), func(t *testing.T) {
					random := rand.New(rand.NewPCG(seed, 0)) //nolint:gosec // A seeded list is the point.
					(&model{fixture: newFixture(t, pageSize, limit), Rand: random}).run()
				})
			}
		}
	}
}

func (m *model) run() {
	defer m.openAllGates()
	for range openLanes {
		m.lanes = append(m.lanes, m.newLane(new(Arena)))
	}
	operations := slices.Concat(
		slices.Repeat([]func(){m.allocOne, m.freeOne}, 12),
		slices.Repeat([]func(){m.shutGate, m.openGate, m.openGate, m.useAgain}, 2),
		[]func(){m.replaceLane, m.contend, m.trimSome})
	for range 2000 {
		operations[m.IntN(len(operations))]()
		m.check()
	}
	for len(m.live) > 0 {
		m.freeOne()
	}
	m.openAllGates()
	for _, l := range m.lanes {
		must.Pass(m, l.line.Now().Await(context.Background()))
	}
	must.Get(m.Trim(tlsf.MaxSize))
	if chunks, ok := m.backing.(*chunked); ok {
		chunks.releasers.Wait()
	}
	m.wantReserved(0)
	if m.holderCount() != 0 {
		m.Errorf("%d arenas still have leases", m.holderCount())
	}
}

func (m *model) newLane(a *Arena) *lane {
	l := &lane{line: m.stream(), arena: a}
	m.Attach(a, l.line)
	return l
}

func (m *model) anyLane() *lane { return m.lanes[m.IntN(openLanes)] }

// check sees to it that memory in use stays behind its addresses.
func (m *model) check() {
	must.Pass(m, m.fault())
	m.touches = slices.DeleteFunc(m.touches, func(t touch) bool { return t.gates <= t.lane.opened })
	for _, t := range m.touches {
		if m.runAt(t.addr, t.size) != t.run {
			m.Fatalf("the memory at %#x has gone from under unfinished work", t.addr)
		}
	}
	for _, o := range m.live {
		if !slices.Equal(o.runs, m.runsOf(o.Block)) {
			m.Fatalf("the memory at %#x has gone from under a live piece", o.Block.Addr)
		}
	}
}

// runAt is the zero run where there is no memory.
func (m *model) runAt(addr uintptr, most int) run {
	r := m.shared.regionOf(addr)
	if r == nil {
		return run{}
	}
	if m.pages() == nil {
		return run{nil, addr, int(addr), most}
	}
	offset := int(addr - r.addr)
	i := offset / onePage
	if i >= len(r.slots) || !r.slots[i].granted {
		return run{}
	}
	return run{r.slots[i].page, addr, offset - r.placeAt(i).first*onePage, min(most, onePage-offset%onePage)}
}

func (m *model) runsOf(b *tlsf.Block) (runs []run) {
	for addr := b.Addr; addr < b.End(); {
		r := m.runAt(addr, int(b.End()-addr))
		if r.size == 0 {
			m.Fatalf("no memory is behind %#x", addr)
		}
		runs, addr = append(runs, r), addr+uintptr(r.size)
	}
	return runs
}

// take goes the way of an allocator's Alloc.
func (m *model) take(l *lane, size int) (Piece, error) {
	piece := Piece{Arena: m.shared, Stream: l.line}
	if l.arena.HasOwn(size) {
		l.arena.Mu.Lock()
		piece.Arena = l.arena
		piece.Block, piece.Class = l.arena.Take(size)
		l.arena.Mu.Unlock()
	} else if l.arena.LockShared(m.shared) {
		piece.Block, piece.Class = m.shared.TakeShared(size, l.line)
		m.shared.Mu.Unlock()
	}
	if piece.Block != nil {
		return piece, nil
	}
	return m.Alloc(l.arena, l.line, size)
}

func (m *model) allocOne() {
	if len(m.live) >= 10 {
		m.freeOne()
	}
	l := m.anyLane()
	size := Round([...]int{1 + m.IntN(4096), 1 + m.IntN(mib), mib + m.IntN(9*mib), onePage * (1 + m.IntN(2))}[m.IntN(4)])
	piece, err := m.take(l, size)
	if short, ok := errors.AsType[*Shortage](err); ok {
		if m.meter.Limit() == 0 {
			m.Fatalf("there is room to grow, but got %+v", *short)
		}
		return
	}
	must.Pass(m, err)
	o := &owned{piece, m.runsOf(piece.Block), []timeline.Mark{{Timeline: l.line, Ticket: piece.Block.Stamp}}}
	for _, r := range o.runs {
		for _, other := range m.live {
			if slices.ContainsFunc(other.runs, r.overlaps) {
				m.Fatalf("the pieces at %#x and %#x share memory", r.addr, other.Block.Addr)
			}
		}
		for _, t := range m.touches {
			if t.overlaps(r) && (t.lane != l || t.ticket > piece.Block.Stamp) {
				m.Fatalf("the piece at %#x, stamped %d, has memory with unfinished work: %+v", r.addr, piece.Block.Stamp, t)
			}
		}
	}
	m.live = append(m.live, o)
	if m.IntN(4) > 0 {
		m.use(o, l)
	}
}

func (m *model) use(o *owned, l *lane) {
	for _, r := range o.runs {
		m.touches = append(m.touches, touch{r, l, l.opened + len(l.gates), l.line.Ticket()})
	}
	o.marks = append(o.marks, l.line.Now())
}

func (m *model) useAgain() {
	if len(m.live) > 0 {
		m.use(m.live[m.IntN(len(m.live))], m.anyLane())
	}
}

func (m *model) freeOne() {
	if len(m.live) > 0 {
		i := m.IntN(len(m.live))
		m.live[i].Release(m.live[i].marks)
		m.live = slices.Delete(m.live, i, i+1)
	}
}

func (m *model) shutGate() {
	if l := m.anyLane(); len(l.gates) < 3 {
		g := gate{make(chan struct{}), l.line.BeforeEvent()}
		must.Pass(m, l.line.Queue(func(s driver.Stream) error { return m.drv.Run(s, func() { <-g.open }) }))
		l.gates = append(l.gates, g)
	}
}

// openGate may tell the stream's timeline how far that lets it get.
func (m *model) openGate() {
	stalled := slices.DeleteFunc(slices.Clone(m.lanes), func(l *lane) bool { return len(l.gates) == 0 })
	if len(stalled) < 2 {
		return
	}
	l := stalled[m.IntN(len(stalled))]
	close(l.gates[0].open)
	l.gates, l.opened = l.gates[1:], l.opened+1
	switch {
	case m.IntN(2) == 0:
	case len(l.gates) > 0:
		l.gates[0].before.NoteReached()
	default:
		must.Pass(m, l.line.Now().Await(context.Background()))
	}
}

func (m *model) openAllGates() {
	for _, l := range m.lanes {
		for _, g := range l.gates {
			close(g.open)
		}
		l.gates = nil
	}
}

// replaceLane closes a stream, and often gives its arena to the next.
func (m *model) replaceLane() {
	i := m.IntN(openLanes)
	old := m.lanes[i]
	must.Pass(m, old.line.Seal())
	m.Detach(old.arena)
	m.lanes = append(m.lanes, old)
	m.lanes[i] = m.newLane([...]*Arena{old.arena, new(Arena)}[m.IntN(2)])
}

func (m *model) contend() { m.anyLane().arena.collisions.Store(contendedScore) }

func (m *model) trimSome() {
	must.Get(m.Trim(m.IntN(4) * onePage))
	for _, a := range m.arenas() {
		a.Mu.Lock()
		a.Compact()
		a.Mu.Unlock()
	}
}
