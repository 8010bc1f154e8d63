package pool

import (
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// A page moves by being mapped at a second place. That needs no fence if its last user was the same stream, and going
// back takes no driver call.

var allClasses = []Class{graphs, large, small}

// idleScan is the result of findIdle, kept so that the next makes no garbage.
type idleScan struct {
	number uint64
	pages  []*page
	costs  []int
}

// idleState is what the scan of that number found out about a page.
type idleState struct {
	scan    uint64
	block   *tlsf.Block   // the free block that it lies wholly in
	lastUse timeline.Mark // the stream's own work on it
}

func (p *paged) isIdle(pg *page) bool { return pg.idle.scan == p.scan.number && pg.spare == nil }

// findIdle lists the pages that lie wholly in free blocks of the shared arena, and that stream could use elsewhere now.
// It goes from the largest blocks to the smallest, and through each from its end, because allocation starts from the
// other side of both. The caller holds the shared arena's lock for as long as it uses the result.
func (p *paged) findIdle(stream *timeline.Timeline, classes []Class) []*page {
	p.scan.number++
	clear(p.scan.pages)
	p.scan.pages = p.scan.pages[:0]
	for _, class := range classes {
		if h := p.shared.heaps[class]; h != nil {
			for b := range h.FreeBlocks(p.cfg.PageSize) {
				p.scanBlock(b, stream)
			}
		}
	}
	// A wide page must be released to be of use elsewhere, so it cannot follow its stream's work.
	p.scan.pages = slices.DeleteFunc(p.scan.pages, func(pg *page) bool {
		if pg.wide() && !pg.idle.lastUse.Known() {
			pg.idle.scan = 0
		}
		return pg.idle.scan == 0
	})
	return p.scan.pages
}

func (p *paged) scanBlock(b *tlsf.Block, stream *timeline.Timeline) {
	w := p.inside(p.shared.regionOf(b.Addr), b)
	for i := w.end - 1; i >= w.first; i-- {
		s := &w.slots[i]
		if pg := s.page; s.serves() && pg.home.first == i && pg.home.end <= w.end && !stops(pg.lastUse, stream) {
			if pg.idle = (idleState{scan: p.scan.number, block: b}); !pg.lastUse.Known() {
				pg.idle.lastUse = pg.lastUse
			}
			p.scan.pages = append(p.scan.pages, pg)
		}
	}
	for z := range p.shared.hazards.each(b.Stamp) {
		if z.mark.Known() {
			continue
		}
		touched := p.windowOf(w.region, z.from, int(z.to-z.from))
		for i := max(touched.first, w.first); i < min(touched.end, w.end); i++ {
			switch s := &w.slots[i]; {
			case !s.serves():
			case z.mark.Timeline != stream:
				s.page.idle.scan = 0
			default:
				s.page.idle.lastUse = timeline.Mark{Timeline: stream, Ticket: max(s.page.idle.lastUse.Ticket, z.mark.Ticket)}
			}
		}
	}
}

// detach makes an idle page spare. The caller still holds the lock under which findIdle listed it.
func (p *paged) detach(pg *page) {
	addr, _ := p.addresses(pg.home)
	b := pg.idle.block
	b.Backed = min(b.Backed, int(addr-b.Addr))
	p.makeSpare(pg, pg.idle.lastUse)
}

// fetch has idle pages fill a window until it lacks at most room. Those that are still mapped there come first.
func (p *paged) fetch(w window, stream *timeline.Timeline, idle []*page, room int) {
	for i := w.first; i < min(w.end, len(w.slots)); i++ {
		if s := &w.slots[i]; s.stale && p.isIdle(s.page) {
			p.detach(s.page)
			p.attach(s.page, w.placeAt(i))
			s.page.idle.scan = 0
		}
	}
	lack := p.lack(w, stream) - room
	for _, pg := range idle {
		if lack <= 0 {
			return
		}
		if p.isIdle(pg) {
			p.detach(pg)
			lack -= pg.slots
		}
	}
}

// move fills all but room of what a window lacks with idle pages, or does nothing.
func (p *paged) move(w window, stream *timeline.Timeline, room int, refusal error) error {
	if err := p.reapSpans(math.MaxInt); err != nil {
		return err
	}
	before := p.cfg.Account.Used()
	if err := p.releaseWideSpares(); err != nil || p.cfg.Account.Used() < before {
		return err
	}
	p.shared.Mu.Lock()
	idle, lack := p.findIdle(stream, allClasses), p.lack(w, stream)-room
	for _, pg := range idle {
		lack -= pg.slots
	}
	if lack <= 0 {
		p.fetch(w, stream, idle, room)
	}
	p.shared.Mu.Unlock()
	if lack > 0 {
		short := &Shortage{Lack: lack * p.cfg.PageSize, Refusal: refusal}
		if !p.cfg.Account.Limited() || refusal != nil { // Wide pages may be waiting for the stream's own work.
			p.addHazards(&short.Forecast, nil)
			short.Pending = 0
		}
		return short
	}
	return p.releaseWideSpares()
}

// takeIdle fills as much of a window as it can with the idle pages of some classes, although there may be room.
func (p *paged) takeIdle(w window, stream *timeline.Timeline, classes []Class) error {
	if len(classes) == 1 && p.shared.heaps[classes[0]] == nil || p.lack(w, stream) == 0 {
		return nil
	}
	p.shared.Mu.Lock()
	p.fetch(w, stream, p.findIdle(stream, classes), 0)
	p.shared.Mu.Unlock()
	return p.releaseWideSpares()
}

// limitStale keeps the mappings of pages that have moved on from piling up.
func (p *paged) limitStale() error {
	if int(p.stale.Load()) <= p.staleLimit() {
		return nil
	}
	return p.unmapStale()
}

func (p *paged) staleLimit() int {
	const perPage, besides = 3, 64
	return perPage*p.cfg.Account.Used()/p.cfg.PageSize + besides
}

// unmapStale empties the stale slots whose work has finished.
func (p *paged) unmapStale() error {
	var places []window
	for _, r := range p.shared.regions() {
		for i := range r.slots {
			if s := &r.slots[i]; s.stale && s.lastUse.Known() {
				places = append(places, r.placeAt(i))
			}
		}
	}
	err := p.unmap(slices.Compact(places))
	for _, r := range p.shared.regions() {
		r.shrinkTable()
	}
	return err
}
