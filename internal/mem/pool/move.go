package pool

import (
	"iter"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// place is the slots of one page.
type place struct {
	region     *region
	first, end int
}

// victimList is pages that have been picked to be unmapped.
type victimList struct {
	places []place
	slots  int
}

// idlePage is a mapped page that lies wholly in a free block.
type idlePage struct {
	place
	block   *tlsf.Block
	lastUse timeline.Mark
}

// move vacates at least count idle slots, or none.
func (p *paged) move(count int, home *Arena, refusal error) error {
	victims, forecast := p.findIdle(count, home)
	if victims.slots < count {
		return &Shortage{Forecast: forecast, Lack: (count - victims.slots) * p.cfg.PageSize, Refusal: refusal}
	}
	unmapped, err := p.unmap(victims)
	p.pageMoves.Add(int64(unmapped))
	return err
}

// findIdle picks count slots' worth of pages whose work has finished, from home last. If those are too few, it also
// sets aside pages whose work has not, and the forecast says when it will have.
func (p *paged) findIdle(count int, home *Arena) (victims victimList, forecast Forecast) {
	arenas := *p.arenas.Load()
	for _, a := range arenas {
		if a != home {
			p.pickFinished(a, &victims, count)
		}
	}
	if home != nil {
		p.pickFinished(home, &victims, count)
	}
	if lack := count - victims.slots; lack > 0 {
		for _, a := range arenas {
			p.setAside(a, lack, &forecast)
		}
	}
	return victims, forecast
}

func (p *paged) pickFinished(a *Arena, victims *victimList, count int) {
	if victims.slots >= count {
		return
	}
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for page := range p.idlePages(a) {
		if !page.lastUse.Known() {
			continue
		}
		page.lastUse.Ticket = 0
		p.leave(page)
		victims.places = append(victims.places, page.place)
		if victims.slots += page.end - page.first; victims.slots >= count {
			return
		}
	}
}

// setAside marks count slots' worth of unfinished pages as leaving, so that a stream which keeps reusing its free
// blocks cannot keep them busy for ever.
func (p *paged) setAside(a *Arena, count int, forecast *Forecast) {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for page := range p.idlePages(a) {
		// Those with no ticket have been picked. One that finished a moment ago must still be reported.
		if page.lastUse.Ticket == 0 {
			continue
		}
		p.leave(page)
		forecast.await(page.lastUse)
		forecast.Pending += (page.end - page.first) * p.cfg.PageSize
		if count -= page.end - page.first; count <= 0 {
			return
		}
	}
}

func (p *paged) leave(page idlePage) {
	for i := page.first; i < page.end; i++ {
		s := &page.region.slots[i]
		s.leaving, s.ticket = true, page.lastUse.Ticket
	}
	addr, _ := p.span(page.region, page.first, page.end)
	page.block.Backed = min(page.block.Backed, int(addr-page.block.Addr))
}

// idlePages goes from the largest free blocks to the smallest, and through each from its end, because allocation
// starts from the other side of both. The caller holds a.Mu.
func (p *paged) idlePages(a *Arena) iter.Seq[idlePage] {
	return func(yield func(idlePage) bool) {
		for _, h := range a.heaps {
			if h == nil {
				continue
			}
			for b := range h.FreeBlocks(p.cfg.PageSize) {
				if !p.yieldIdle(h.regionOf(b), b, a.stampOf(b), yield) {
					return
				}
			}
		}
	}
}

func (p *paged) yieldIdle(r *region, b *tlsf.Block, stamp timeline.Mark, yield func(idlePage) bool) bool {
	low, high := p.pagesInside(r, b)
	for next := high; next > low; {
		first, end := r.pageAt(next - 1)
		s, lastUse := &r.slots[first], stamp
		if next = first; !s.mapped() || first < low || end > high {
			continue
		}
		if s.leaving {
			lastUse.Ticket = s.ticket
		}
		if !yield(idlePage{place{r, first, end}, b, lastUse}) {
			return false
		}
	}
	return true
}

// unmap vacates the victims, with one call for each run of neighbours, and counts the slots.
func (p *paged) unmap(victims victimList) (slots int, err error) {
	for rest := victims.places; len(rest) > 0; {
		run := rest[0]
		for rest = rest[1:]; len(rest) > 0 && rest[0].region == run.region && rest[0].end == run.first; rest = rest[1:] {
			run.first = rest[0].first
		}
		if err := p.clear(run.region, run.first, run.end); err != nil {
			return slots, err
		}
		slots += run.end - run.first
	}
	return slots, nil
}
