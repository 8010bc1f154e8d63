package pool

import (
	"iter"
	"sort"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

const (
	// smallMax divides a paged arena's two heaps.
	smallMax = 1 << 20
	// largeDepth makes the large heap all but an exact best fit. That decides how much a pool reserves, while the
	// small heap's fit decides how fast it is.
	largeDepth = 16
)

// Class picks one of an arena's heaps.
type Class uint8

const (
	large Class = iota
	small
)

// Arena is the free space of one stream. The zero Arena, attached to no pool, never has any.
type Arena struct {
	// Mu guards the arena. Its owner guards its own fast-path state with it too, and so locks once.
	Mu lockrank.Spin[lockrank.Shard]

	stream       *timeline.Timeline // nil in the shared arena
	heaps        [2]*heap           // made on first use; written under Pool.mu too
	smallMax     int
	pendingBytes int
	pending      []pendingQueue
}

type heap struct {
	tlsf.Heap
	regions []*region // by address; written under Pool.mu and Arena.Mu both
}

type region struct {
	addr  uintptr
	size  int
	first *tlsf.Block

	slots []slot // paged: the page table, up to the highest page ever mapped

	release func() error // chunked: gives the memory back to the Source
	lease   Piece        // chunked: set instead for a part of the shared arena

	retired map[*tlsf.Block]bool // chunked: taken for good; under Pool.mu
}

// Piece is memory that has been handed out.
type Piece struct {
	Arena *Arena
	Block *tlsf.Block
	Class Class
}

func (a *Arena) classOf(size int) Class {
	if size <= a.smallMax {
		return small
	}
	return large
}

// Take hands out size bytes, a positive result of Round, if that needs no more memory. Otherwise the piece has no
// Block. The caller holds Mu.
func (a *Arena) Take(size int) Piece {
	if a.pendingBytes != 0 {
		a.collect()
	}
	class := a.classOf(size)
	h := a.heaps[class]
	if h == nil {
		return Piece{}
	}
	b := h.Find(size)
	if b == nil || b.Backed < size {
		return Piece{}
	}
	h.Take(b, size)
	return Piece{a, b, class}
}

// Put takes back a block that no other stream has used. The caller holds Mu.
func (a *Arena) Put(b *tlsf.Block, class Class, usedByOwnStream bool) {
	if usedByOwnStream {
		b.Stamp = a.stream.Ticket()
	}
	a.heaps[class&1].Release(b)
}

// Ready is the moment from which streams other than the arena's own may use a piece that was just handed out.
func (p Piece) Ready() timeline.Mark {
	p.Arena.Mu.Lock()
	defer p.Arena.Mu.Unlock()
	return p.Arena.stampOf(p.Block)
}

func (a *Arena) stampOf(b *tlsf.Block) timeline.Mark {
	return timeline.Mark{Timeline: a.stream, Ticket: b.Stamp}
}

// takeAnyBacked searches every free block for the tightest that has memory behind it. Unless the request comes from
// the arena's own stream, the block must be finished; busy is then the earliest moment at which one will be.
func (a *Arena) takeAnyBacked(size int, ownStream bool) (piece Piece, busy timeline.Mark) {
	preferred := a.classOf(size)
	for _, class := range [...]Class{preferred, preferred ^ 1} {
		if piece, busy = a.takeBacked(class, size, ownStream, busy); piece.Block != nil {
			break
		}
	}
	return piece, busy
}

func (a *Arena) takeBacked(class Class, size int, ownStream bool, busy timeline.Mark) (Piece, timeline.Mark) {
	h := a.heaps[class]
	if h == nil {
		return Piece{}, busy
	}
	var best *tlsf.Block
	for b := range h.FreeBlocks(size) {
		switch {
		case b.Backed < size:
		case !ownStream && !a.stampOf(b).Known():
			if busy.Ticket == 0 || b.Stamp < busy.Ticket {
				busy = a.stampOf(b)
			}
		case best == nil || b.Size < best.Size:
			best = b
		}
	}
	if best == nil {
		return Piece{}, busy
	}
	h.Take(best, size)
	return Piece{a, best, class}, busy
}

// addRegion needs Pool.mu and a.Mu.
func (a *Arena) addRegion(class Class, r *region, backed int) {
	h := a.heaps[class]
	if h == nil {
		h = new(heap)
		h.Depth = [...]int{large: largeDepth, small: 1}[class]
		a.heaps[class] = h
	}
	r.first = h.AddRange(r.addr, r.size, backed)
	at := h.regionsUpTo(r.addr)
	h.regions = append(h.regions, nil)
	copy(h.regions[at+1:], h.regions[at:])
	h.regions[at] = r
}

// removeRegion needs Pool.mu and Arena.Mu, and a region that is wholly free.
func (h *heap) removeRegion(r *region) {
	h.RemoveRange(r.first)
	at := h.regionsUpTo(r.addr) - 1
	h.regions = append(h.regions[:at:at], h.regions[at+1:]...) // a copy, since callers are ranging over the old list
}

func (h *heap) regionsUpTo(addr uintptr) int {
	return sort.Search(len(h.regions), func(i int) bool { return h.regions[i].addr > addr })
}

func (h *heap) regionOf(b *tlsf.Block) *region { return h.regions[h.regionsUpTo(b.Addr)-1] }

// regions visits each region with its heap. The caller holds Pool.mu or a.Mu.
func (a *Arena) regions() iter.Seq2[*heap, *region] {
	return func(yield func(*heap, *region) bool) {
		for _, h := range a.heaps {
			if h == nil {
				continue
			}
			for _, r := range h.regions {
				if !yield(h, r) {
					return
				}
			}
		}
	}
}

func (r *region) idle() bool { return r.first.IsFree() && r.first.Whole() }
