package pool

import (
	"container/list"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Config describes a pool. It is paged if PageSize is set, and otherwise takes chunks from Source.
type Config struct {
	Device  driver.Device
	Account quota.Account
	// Freed is notified when memory comes back other than through a free.
	Freed *quota.Signal
	// Releases keeps the releases that failed.
	Releases *backlog.Backlog

	PageSize int
	// Addresses counts the address space that all the device's pools have reserved.
	Addresses *atomic.Int64

	Source Source
	// FewChunks lets chunks go on growing, by an eighth of the pool, where each costs a descriptor.
	FewChunks bool
}

// Pool owns memory and spreads it over arenas.
type Pool struct {
	cfg     Config
	backing backing
	shared  *Arena

	mu lockrank.Mutex[lockrank.Pool] // the page tables, the spare pages and the lists of regions

	// These are under the shared arena's lock.
	holders  list.List // of the streams' arenas that have leases; those most likely to have blocks to spare come first
	streams  map[*timeline.Timeline]*Arena
	graphs   map[*Arena]struct{}
	frontier *Arena // may hold the small class's addresses that have no pages yet
	frozen   bool   // written under mu too
	// handedOut covers the stamps of pieces from Alloc, which their owners may not have noted yet.
	handedOut markSet

	scarce    atomic.Int32 // requests that have met a shortage, while which no arena leases more than it needs
	chunkSize atomic.Int64
	pageMoves atomic.Int64
}

// backing is what differs between paged and chunked pools.
type backing interface {
	// grow puts memory behind a new piece. Its error is a *Shortage when memory is all that it lacks.
	grow(r *request) (Piece, error)
	// reserve takes memory ahead of need.
	reserve(size int) error
	// trim gives back up to size bytes that are idle in the shared arena.
	trim(size int) (Forecast, error)
	close()
}

// New makes an empty pool around its shared arena.
func New(cfg Config, shared *Arena) *Pool {
	p := &Pool{cfg: cfg, shared: shared, streams: map[*timeline.Timeline]*Arena{}, graphs: map[*Arena]struct{}{}}
	shared.pool, shared.role = p, roleShared
	if cfg.PageSize > 0 {
		p.backing = &paged{Pool: p, vm: cfg.Device.Optional().VirtualMemory, spans: map[*Span]struct{}{}}
	} else {
		p.backing = &chunked{Pool: p}
	}
	return p
}

// Attach makes a into the arena of a stream. It is the zero Arena, or one that has been detached.
func (p *Pool) Attach(a *Arena, stream *timeline.Timeline) {
	if a.pool == nil {
		a.pool = p
	}
	a.lockBoth()
	defer a.unlockBoth()
	a.stream, p.streams[stream] = stream, a
	a.collisions.Store(0)
}

// Detach ends an arena's tie to its stream, which has closed. Its free blocks go to the shared arena, and its pieces
// follow as they are released.
func (p *Pool) Detach(a *Arena) {
	a.lockBoth()
	defer a.unlockBoth()
	a.giveBackEverything()
	delete(p.streams, a.stream)
	if p.frontier == a {
		p.frontier = nil
	}
	for _, h := range a.heaps {
		if h != nil {
			p.handedOut.add(timeline.Mark{Timeline: a.stream, Ticket: h.newestStamp})
			h.stamped, h.newestStamp = footprint{}, 0
		}
	}
	a.stream = nil
}

// arenas lists those that have blocks. The shared one is last, because blocks that change arena meanwhile end up there.
func (p *Pool) arenas() []*Arena {
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	arenas := slices.Collect(maps.Keys(p.graphs))
	for e := p.holders.Front(); e != nil; e = e.Next() {
		arenas = append(arenas, e.Value.(*Arena))
	}
	return append(arenas, p.shared)
}

// Reserve takes size bytes at once, for any stream to use.
func (p *Pool) Reserve(size int) error { return p.backing.reserve(size) }

// Trim gives back up to size bytes that are idle now, and says what to wait for to get more.
func (p *Pool) Trim(size int) (Forecast, error) {
	p.scarce.Add(1)
	defer p.scarce.Add(-1)
	earlier := p.reclaimAll(tlsf.MaxSize)
	forecast, err := p.backing.trim(size)
	forecast.Merge(Forecast{Marks: earlier})
	p.addUnfinished(&forecast, nil)
	return forecast, err
}

// Compact lets go of the arena's unused bookkeeping. The caller holds Mu.
func (a *Arena) Compact() {
	for class, h := range a.heaps {
		switch {
		case h == nil:
		case a.role != roleShared && h.leased == 0:
			a.heaps[class] = nil
		default:
			h.Compact()
		}
	}
	if a.pending.bytes == 0 {
		a.pending = pendingFrees{}
	}
	if a.role == roleShared {
		a.pool.handedOut.prune()
	}
	for range a.allHazards() {
		return
	}
	if a.hazards.all != nil {
		for b := range a.blocks() {
			if b.IsFree() {
				b.Stamp = 0
			}
		}
		a.hazards = hazardTable{}
	}
}

// Marks covers all the work that may still touch freed memory, also where Alloc has handed that out again.
func (p *Pool) Marks() []timeline.Mark {
	var marks []timeline.Mark
	if pages := p.pages(); pages != nil {
		marks = pages.marks()
	}
	for _, a := range p.arenas() {
		a.Mu.Lock()
		for _, h := range a.heaps {
			if h != nil && a.stream != nil {
				marks = append(marks, timeline.Mark{Timeline: a.stream, Ticket: h.newestStamp})
			}
		}
		for z := range a.allHazards() {
			marks = append(marks, z.mark)
		}
		for stream, item := range a.pending.all() {
			marks = append(append(marks, timeline.Mark{Timeline: stream, Ticket: item.ticket}), item.others...)
		}
		marks = append(marks, a.launches...)
		a.Mu.Unlock()
	}
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	for stream, ticket := range p.handedOut.tickets {
		marks = append(marks, timeline.Mark{Timeline: stream, Ticket: ticket})
	}
	return slices.DeleteFunc(marks, timeline.Mark.Known)
}

// Close gives everything back. Nothing else is using the pool, and its Marks have been reached.
func (p *Pool) Close() {
	p.backing.close()
	for _, a := range p.arenas() {
		a.lockBoth()
		a.heaps, a.pending, a.hazards, a.addresses = [classCount]*heap{}, pendingFrees{}, hazardTable{}, nil
		a.noteLeases()
		delete(p.graphs, a)
		a.unlockBoth()
	}
}

// PageMoves counts the times that a page which served in one place was mapped in another.
func (p *Pool) PageMoves() int64 { return p.pageMoves.Load() }

// Round is the space that a request takes.
func Round(size int) int { return (size + tlsf.Unit - 1) &^ (tlsf.Unit - 1) }
