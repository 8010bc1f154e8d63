package pool

import (
	"errors"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

const (
	// maxInquiries bounds the busy streams and the arenas that one request asks in vain while the pool can grow instead.
	maxInquiries = 32
	// backedSearch is how many fits a request looks at for one with memory behind it, while the pool can grow instead.
	backedSearch = 32
	// leastReclaimed is the smallest block that is worth taking from a stream while the pool can grow instead.
	leastReclaimed = 16 * bytesize.KiB
)

// ErrDetached is the error of a request whose stream's arena was detached meanwhile.
var ErrDetached = errors.New("the arena has left its stream")

// request is one call of Alloc.
type request struct {
	arena  *Arena
	stream *timeline.Timeline // nil if the memory must have no work on it
	size   int
	from   Class // the shared heap that serves it
	leased bool  // the piece is to be the arena's own
}

// Alloc is the slow path of Take and TakeShared. stream is that of a, and nil for the shared arena or a graph's.
func (p *Pool) Alloc(a *Arena, stream *timeline.Timeline, size int) (Piece, error) {
	r := request{arena: a, stream: stream, size: Round(size)}
	if p.cfg.PageSize > 0 {
		r.from = classOf(r.size)
	}
	r.leased = a != p.shared && (r.size <= SmallMax || stream == nil || a.contended())
	if r.leased && stream == nil && r.from == large && p.cfg.PageSize > 0 {
		r.from = graphs
	}
	if a != p.shared {
		a.requests.Add(1)
		defer a.requests.Add(-1)
	}
	if piece, err := p.reuse(&r); piece.Block != nil || err != nil {
		return piece, err
	}
	return p.grow(r)
}

// grow takes its own copy of the request, so that only this path moves it to the heap.
func (p *Pool) grow(r request) (Piece, error) {
	piece, err := p.backing.grow(&r)
	if _, short := errors.AsType[*Shortage](err); !short {
		return piece, err
	}
	p.scarce.Add(1)
	defer p.scarce.Add(-1)
	earlier := p.reclaimAll(r.size)
	if piece, err := p.takeAnywhere(&r); piece.Block != nil || err != nil {
		return piece, err
	}
	piece, err = p.backing.grow(&r)
	if short, ok := errors.AsType[*Shortage](err); ok {
		// Another goroutine may have collected a pending piece just after this one had passed it by.
		short.Merge(Forecast{Marks: earlier})
		p.addUnfinished(&short.Forecast, r.stream)
	}
	return piece, err
}

// reuse looks for memory that the pool has already, and that no other stream is still using. It may find none.
func (p *Pool) reuse(r *request) (piece Piece, err error) {
	a := r.arena
	if a != p.shared {
		if piece = p.takeOwn(r); piece.Block != nil || r.from == graphs {
			return piece, nil
		}
	}
	try := func() bool {
		piece, err = p.takeShared(r)
		return piece.Block != nil || err != nil
	}
	if try() || p.shared.pollUntil(try) {
		return piece, err
	}
	if a != p.shared && r.stream != nil && p.giveBackOwn(r) && try() {
		return piece, err
	}
	for range min(p.holderCount(), maxInquiries) {
		if p.reclaimFirst(r) && try() {
			break
		}
	}
	return piece, err
}

// takeOwn is Take after asking about the arena's pending frees.
func (p *Pool) takeOwn(r *request) (piece Piece) {
	a := r.arena
	try := func() bool {
		a.Mu.Lock()
		defer a.Mu.Unlock()
		if a.stream == r.stream {
			piece = Piece{Arena: a, Stream: r.stream}
			piece.Block, piece.Class = a.Take(r.size)
		}
		return piece.Block != nil
	}
	if !try() && !a.pollUntil(try) && !r.leased {
		p.giveBackOwn(r) // They may merge into a fit in the shared arena.
	}
	return piece
}

// pollUntil takes back pending frees, a stream at a time, until done says that it has been enough.
func (a *Arena) pollUntil(done func() bool) bool {
	for inVain, tries := 0, 0; inVain < min(a.pendingStreams(), maxInquiries) && tries < 8*maxInquiries; tries++ {
		if !a.pollFirst() {
			inVain++
		} else if done() {
			return true
		}
	}
	return false
}

// giveBackOwn returns the free large blocks of the request's arena, for a large request.
func (p *Pool) giveBackOwn(r *request) bool {
	a := r.arena
	if r.size <= SmallMax || !a.cacheLarge.Load() {
		return false
	}
	a.lockBoth()
	defer a.unlockBoth()
	return a.giveBackAll(large, tlsf.Unit, every)
}

// lock takes the locks that handOut needs.
func (r *request) lock() {
	if r.leased {
		r.arena.lockBoth()
	} else {
		r.arena.pool.shared.Mu.Lock()
	}
}

func (r *request) unlock() {
	if r.leased {
		r.arena.unlockBoth()
	} else {
		r.arena.pool.shared.Mu.Unlock()
	}
}

// bestFit prefers a free block with memory behind it to a tighter one with none. The caller holds the shared lock.
func (p *Pool) bestFit(r *request) (*heap, *tlsf.Block) {
	h := p.shared.heaps[r.from]
	if h == nil || p.frozen {
		return nil, nil
	}
	tightest := h.Find(r.size)
	if tightest == nil || tightest.Backed >= r.size {
		return h, tightest
	}
	left := backedSearch
	for b := range h.Fits(r.size) {
		if b.Backed >= r.size {
			return h, b
		}
		if left--; left == 0 {
			break
		}
	}
	return h, tightest
}

// handOut makes a piece of a block that has just been taken from the shared arena. The caller has called r.lock.
func (p *Pool) handOut(r *request, from Class, b *tlsf.Block, grown bool) (Piece, error) {
	p.handedOut.add(timeline.Mark{Timeline: r.stream, Ticket: b.Stamp})
	switch a := r.arena; {
	case !r.leased:
		return Piece{p.shared, b, r.stream, from}, nil
	case a.stream != r.stream:
		p.shared.Put(b, from, r.stream, b.Stamp)
		return Piece{}, ErrDetached
	case r.size <= SmallMax:
		return Piece{a, a.leaseSmall(from, b, grown), r.stream, small}, nil
	default:
		return Piece{a, a.addLease(large, from, b), r.stream, large}, nil
	}
}

// takeAnywhere is the last resort: any free range of any class that has memory behind it, and that the stream may use.
func (p *Pool) takeAnywhere(r *request) (Piece, error) {
	if r.arena != p.shared {
		if piece := p.takeOwn(r); piece.Block != nil {
			return piece, nil
		}
	}
	r.lock()
	defer r.unlock()
	for _, from := range [...]Class{r.from, large, small, graphs} {
		h := p.shared.heaps[from]
		if h == nil || p.frozen {
			continue
		}
		for b := range h.Fits(r.size) {
			if addr := p.shared.hazards.firstGap(b, r.size, r.stream); addr != 0 && int(addr-b.Addr)+r.size <= b.Backed {
				return p.handOut(r, from, p.shared.takeAt(h, b, addr, r.size, r.stream), false)
			}
		}
	}
	return Piece{}, nil
}
