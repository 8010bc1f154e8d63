package pool

import (
	"container/list"
	"iter"
	"sync/atomic"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

const (
	// SmallMax is the largest block of the small class.
	SmallMax = 1 << 20
	// largeDepth makes the large heaps all but an exact best fit. That decides how much a pool reserves, while the
	// small heaps' fit decides how fast it is.
	largeDepth = 16
)

// Class picks one of an arena's heaps.
type Class uint8

const (
	large Class = iota
	small
	// graphs is, in the shared arena, the addresses that graph arenas lease for their large blocks.
	graphs

	classCount = 4 // a power of two, so that a mask stands in for a bounds check
)

func classOf(size int) Class {
	if size <= SmallMax {
		return small
	}
	return large
}

type role uint8

const (
	roleStream role = iota // also that of a stream that has closed, or of graphs that have
	roleShared
	roleGraph
)

// Arena is a set of free blocks under one lock. The zero Arena, attached to no pool, never has any.
type Arena struct {
	// Mu guards the arena. Its owner guards its own fast-path state with it too, and so locks once.
	Mu lockrank.Spin[lockrank.Shard]

	role       role
	stream     *timeline.Timeline // of an open stream's arena
	heaps      [classCount]*heap  // made on first use
	takes      uint64             // lets others see whether the arena is in use
	cacheLarge atomic.Bool        // the large heap has leases
	collisions atomic.Int32       // see LockShared
	pending    pendingFrees

	// Of the shared arena.
	hazards      hazardTable
	crowdedUntil uint64 // a count of takes

	pool          *Pool
	takesSeen     uint64
	lastCollision atomic.Int64    // since processStart
	requests      atomic.Int32    // calls of Pool.Alloc under way
	runningUntil  atomic.Int64    // see lockUnlessRunning
	holder        *list.Element   // in Pool.holders while there are leases; under the shared arena's lock too
	addresses     *tlsf.Block     // of a graph arena: leased, with no pages yet, for its next large blocks
	launches      []timeline.Mark // of a graph arena that has been dissolved: they may touch its pieces
}

type heap struct {
	// The blocks that have stamps not known to be reached, the newest being newestStamp, were freed within stamped. A
	// merge spreads a stamp over its whole block, and this keeps it from tying up finished memory.
	stamped     footprint
	newestStamp uint64

	tlsf.Heap
	regions []*region                  // of the shared arena, by address; written under Pool.mu and Arena.Mu both
	leases  btree.Map[uintptr, *lease] // of any other
	leased  int
}

// heap needs Mu.
func (a *Arena) heap(class Class) *heap {
	if a.heaps[class] == nil {
		a.heaps[class] = new(heap)
		if a.heaps[class].Depth = largeDepth; class == small {
			a.heaps[class].Depth = 1
		}
	}
	return a.heaps[class]
}

// Piece is memory that has been handed out. The stamp of its block is the ticket of Stream from which others may use it.
type Piece struct {
	Arena  *Arena
	Block  *tlsf.Block
	Stream *timeline.Timeline // that may have it back at once; nil if none may
	Class  Class
}

// Take hands out size bytes, a positive result of Round, from a stream's or a graph's own blocks. If it cannot, the
// block is nil. The caller holds Mu.
func (a *Arena) Take(size int) (*tlsf.Block, Class) {
	if a.pending.bytes != 0 {
		a.collect()
	}
	class := classOf(size)
	h := a.heaps[class%classCount]
	if h == nil {
		return nil, 0
	}
	b := h.Find(size)
	if b == nil || b.Backed < size {
		return nil, 0
	}
	h.Take(b, size)
	a.takes++
	return b, class
}

// Put takes back a block that only stream has used, up to the ticket. Unless the arena is the shared one, that is its
// own stream. The caller holds Mu.
func (a *Arena) Put(b *tlsf.Block, class Class, stream *timeline.Timeline, ticket uint64) {
	h := a.heaps[class%classCount]
	if a.role == roleShared {
		var list hazardList
		if ticket != 0 {
			list = a.hazards.single(hazard{from: b.Addr, to: b.End(), mark: timeline.Mark{Timeline: stream, Ticket: ticket}})
		}
		a.putShared(h, b, list)
		return
	}
	if b.Stamp = ticket; ticket != 0 {
		h.noteStamp(stream, ticket, b.Addr, b.End())
	}
	h.Release(b)
}

func (h *heap) noteStamp(stream *timeline.Timeline, ticket uint64, from, to uintptr) {
	if ticket != h.newestStamp {
		switch done := stream.Done(); {
		case ticket <= done:
			return
		case h.newestStamp <= done:
			h.stamped = footprint{from: from, to: to}
		}
		h.newestStamp = max(h.newestStamp, ticket)
	}
	h.stamped.add(from, to)
}

// hazardsOf visits, by address, the parts of a free block of a stream's arena that the stream may still be touching.
func (a *Arena) hazardsOf(h *heap, b *tlsf.Block) iter.Seq[hazard] {
	return func(yield func(hazard) bool) {
		mark := timeline.Mark{Timeline: a.stream, Ticket: b.Stamp}
		if a.stream == nil || mark.Known() {
			return
		}
		for from, to := h.stamped.next(b.Addr, b.End()); from < to; from, to = h.stamped.next(to, b.End()) {
			if !yield(hazard{from: from, to: to, mark: mark}) {
				return
			}
		}
	}
}

// IsShared reports whether this is the arena of no stream or graph.
func (a *Arena) IsShared() bool { return a.role == roleShared }

// HasOwn reports whether a request of size should try the stream's own arena, rather than the shared one.
func (a *Arena) HasOwn(size int) bool { return size <= SmallMax || a.cacheLarge.Load() }

// lockBoth takes Mu and the shared arena's, which may be the same.
func (a *Arena) lockBoth() {
	a.Mu.Lock()
	if a != a.pool.shared {
		lockrank.LockInner(&a.pool.shared.Mu)
	}
}

func (a *Arena) unlockBoth() {
	if a != a.pool.shared {
		lockrank.UnlockInner(&a.pool.shared.Mu)
	}
	a.Mu.Unlock()
}

// ranges visits the arena's regions or leases. The caller holds Mu.
func (a *Arena) ranges() iter.Seq2[*heap, tlsf.Range] {
	return func(yield func(*heap, tlsf.Range) bool) {
		for _, h := range a.heaps {
			if h == nil {
				continue
			}
			for _, r := range h.regions {
				if !yield(h, r.Range) {
					return
				}
			}
			for _, l := range h.leases.Values() {
				if !yield(h, l.Range) {
					return
				}
			}
		}
	}
}

// blocks visits the arena's blocks, free or taken, but not those that it has leased out. The caller holds Mu.
func (a *Arena) blocks() iter.Seq[*tlsf.Block] {
	return func(yield func(*tlsf.Block) bool) {
		for _, r := range a.ranges() {
			for b := range r.First.Onward() {
				if !isLeased(b) && !yield(b) {
					return
				}
			}
		}
	}
}
