package pool

import (
	"cmp"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// setAside moves a range that a busy stream may still touch from the shared arena to that stream's own, where the
// stream can go on reusing it and other requests do not meet it. It reports false if it may not.
func (p *Pool) setAside(r *request, stream *timeline.Timeline) bool {
	shared := p.shared
	shared.Mu.Lock()
	owner := cmp.Or(p.streams[stream], shared)
	shared.Mu.Unlock()

	owner.lockBoth()
	defer owner.unlockBoth()
	if p.scarce.Load() > 0 {
		return false
	}
	h, b := p.bestFit(r)
	if b == nil {
		return true
	}
	z := shared.hazards.blocker(b, r.size, r.stream)
	if z == nil || z.mark.Timeline != stream {
		return true // Another goroutine has changed the heap.
	}
	b = shared.takeAt(h, b, z.from, int(z.to-z.from), stream)
	if owner.stream != stream { // It has closed.
		shared.release(Piece{Arena: shared, Block: b, Class: r.from}, []timeline.Mark{{Timeline: stream, Ticket: b.Stamp}})
		return true
	}
	class := classOf(b.Size)
	if p.cfg.PageSize > 0 {
		class = r.from
	}
	b = owner.addLease(class, r.from, b)
	owner.Put(b, class, stream, b.Stamp)
	return true
}

func (p *Pool) holderCount() int {
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	return p.holders.Len()
}

// reclaimFirst takes the finished blocks that could serve a request from the first arena that has leases, and sends
// that arena to the end of the list. It reports whether there were any.
func (p *Pool) reclaimFirst(r *request) bool {
	p.shared.Mu.Lock()
	first := p.holders.Front()
	if first != nil {
		p.holders.MoveToBack(first)
	}
	p.shared.Mu.Unlock()
	if first == nil {
		return false
	}
	a := first.Value.(*Arena)
	if a == r.arena && r.size > SmallMax {
		a.Mu.Lock()
	} else if a == r.arena || !a.lockUnlessRunning() {
		return false
	}
	active, orphan, pending := a.takes != a.takesSeen, a.stream == nil, a.pending.bytes > 0
	a.takesSeen = a.takes
	a.Mu.Unlock()

	collected := pending && a.pollFirst() && orphan
	some, unfinished := a.giveBackFinished(r, active)
	if unfinished.Ticket != 0 && unfinished.Poll() {
		some, _ = a.giveBackFinished(r, active)
	}
	return some || collected
}

// giveBackFinished also returns the mark of a block that it would have given if its work had finished.
func (a *Arena) giveBackFinished(r *request, active bool) (some bool, unfinished timeline.Mark) {
	a.lockBoth()
	defer a.unlockBoth()
	for _, class := range [...]Class{large, small} {
		if a.pool.cfg.PageSize > 0 && class != r.from {
			continue
		}
		// An arena in use keeps its small change, or streams that run side by side would take it from each other for ever.
		least := leastReclaimed
		if active {
			least = max(least, a.held(class)/8)
		}
		gave := a.giveBackAll(class, least, func(h *heap, b *tlsf.Block) bool {
			busy := 0
			for z := range a.hazardsOf(h, b) {
				busy, unfinished = busy+int(z.to-z.from), z.mark
			}
			// A little work of a stream that has stopped allocating must not keep all that has merged with its block.
			return busy == 0 || !active && b.Backed-busy >= max(least, r.size)
		})
		if some = some || gave; gave && class == large && !active {
			a.collisions.Store(0)
		}
	}
	return some, unfinished
}

// reclaimFrontier takes back the small class's addresses that have no pages yet.
func (p *Pool) reclaimFrontier() {
	p.shared.Mu.Lock()
	a := p.frontier
	p.frontier = nil
	p.shared.Mu.Unlock()
	if a == nil {
		return
	}
	a.lockBoth()
	defer a.unlockBoth()
	if h := a.heaps[small]; h != nil {
		for b := range h.FreeBlocks(tlsf.Unit) {
			if b.Backed < b.Size {
				a.giveBack(h, b)
			}
			return // Only the largest block can be it.
		}
	}
}

// reclaimAll brings into the shared arena whatever could serve a request of size bytes or free a page, finished or not,
// and asks the driver about all the work on freed memory. It returns the marks that pending frees were still waiting for.
func (p *Pool) reclaimAll(size int) []timeline.Mark {
	if pages := p.pages(); pages != nil {
		pages.pollSpans(math.MaxInt)
	}
	var earlier Forecast
	for _, a := range p.arenas() {
		a.pollAll()
		a.lockBoth()
		a.addPending(&earlier)
		if a.role == roleStream {
			useful := func(_ *heap, b *tlsf.Block) bool {
				return b.Size >= min(size, cmp.Or(p.cfg.PageSize, size)) || b.Left() == nil || b.Right() == nil
			}
			a.giveBackAll(large, tlsf.Unit, useful)
			a.giveBackAll(small, tlsf.Unit, useful)
		}
		a.unlockBoth()
	}
	p.pollHazards(math.MaxInt)
	return slices.DeleteFunc(earlier.Marks, timeline.Mark.Known)
}

// pollHazards asks the driver about the hazards of up to so many streams.
func (p *Pool) pollHazards(most int) {
	newest := map[*timeline.Timeline]uint64{}
	p.shared.Mu.Lock()
	for z := range p.shared.allHazards() {
		if ticket, seen := newest[z.mark.Timeline]; seen || len(newest) < most {
			newest[z.mark.Timeline] = max(ticket, z.mark.Ticket)
		}
	}
	p.shared.Mu.Unlock()
	for stream, ticket := range newest {
		timeline.Mark{Timeline: stream, Ticket: ticket}.Poll()
	}
}

// addUnfinished adds to a forecast the freed memory that stream, which may be nil, cannot use yet.
func (p *Pool) addUnfinished(forecast *Forecast, stream *timeline.Timeline) {
	if pages := p.pages(); pages != nil && !pages.isFrozen() {
		pages.addUnfinishedPages(forecast, stream)
	}
	for _, a := range p.arenas() {
		a.Mu.Lock()
		a.addPending(forecast)
		a.Mu.Unlock()
	}
	p.addHazards(forecast, stream)
}

// addPending needs Mu.
func (a *Arena) addPending(forecast *Forecast) {
	forecast.Pending += a.pending.bytes
	for _, q := range a.pending.byStream {
		forecast.await(q.oldest())
	}
}

func (p *Pool) addHazards(forecast *Forecast, stream *timeline.Timeline) {
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	for z := range p.shared.allHazards() {
		if z.stops(stream) {
			forecast.Pending += int(z.to - z.from)
			forecast.await(z.mark)
		}
	}
}
