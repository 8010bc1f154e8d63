package pool

import (
	"iter"

	"github.com/gpumem/gpumem/internal/timeline"
	"github.com/gpumem/gpumem/internal/tlsf"
)

// place is one slot of a region.
type place struct {
	region *region
	index  int
}

// idlePage is a mapped page that lies wholly in a free block.
type idlePage struct {
	place
	block   *tlsf.Block
	lastUse timeline.Mark
}

// move makes count idle pages spare, or none.
func (p *paged) move(count int, home *Arena, refusal error) error {
	victims, outlook := p.findIdle(count, home)
	if len(victims) < count {
		return &Shortage{Outlook: outlook, Lack: (count - len(victims)) * p.cfg.PageSize, Refusal: refusal}
	}
	had := len(p.spare)
	err := p.unmap(victims)
	p.pageMoves.Add(int64(len(p.spare) - had))
	return err
}

// findIdle picks up to count pages whose work has finished, from home last. If those are too few, it also sets
// aside pages whose work has not, and the outlook says when it will have.
func (p *paged) findIdle(count int, home *Arena) (victims []place, outlook Outlook) {
	arenas := *p.arenas.Load()
	for _, a := range arenas {
		if a != home {
			victims = p.pickFinished(a, victims, count)
		}
	}
	if home != nil {
		victims = p.pickFinished(home, victims, count)
	}
	if lack := count - len(victims); lack > 0 {
		for _, a := range arenas {
			p.setAside(a, lack, &outlook)
		}
	}
	return victims, outlook
}

func (p *paged) pickFinished(a *Arena, victims []place, count int) []place {
	if len(victims) >= count {
		return victims
	}
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for page := range p.idlePages(a) {
		if !page.lastUse.Known() {
			continue
		}
		page.lastUse.Ticket = 0
		p.leave(page)
		if victims = append(victims, page.place); len(victims) == count {
			break
		}
	}
	return victims
}

// setAside marks up to count unfinished pages as leaving, so that a stream which keeps reusing its free blocks
// cannot keep them busy for ever.
func (p *paged) setAside(a *Arena, count int, outlook *Outlook) {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for page := range p.idlePages(a) {
		// Those with no ticket have been picked. One that finished a moment ago must still be reported.
		if page.lastUse.Ticket == 0 {
			continue
		}
		p.leave(page)
		outlook.await(page.lastUse)
		outlook.Pending += p.cfg.PageSize
		if count--; count == 0 {
			return
		}
	}
}

func (p *paged) leave(page idlePage) {
	s := &page.region.slots[page.index]
	s.leaving, s.ticket = true, page.lastUse.Ticket
	addr, _ := p.span(page.region, page.index, page.index)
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
				r := h.regionOf(b)
				first, end := p.pagesInside(r, b)
				for i := end - 1; i >= first; i-- {
					s, lastUse := &r.slots[i], a.stampOf(b)
					if s.leaving {
						lastUse.Ticket = s.ticket
					}
					if s.mapped() && !yield(idlePage{place{r, i}, b, lastUse}) {
						return
					}
				}
			}
		}
	}
}

// unmap makes the victims spare, with one call for each run of neighbours.
func (p *paged) unmap(victims []place) error {
	for len(victims) > 0 {
		top, length := victims[0], 1
		for length < len(victims) && victims[length] == (place{top.region, top.index - length}) {
			length++
		}
		first, end := top.index-length+1, top.index+1
		if err := p.cfg.Device.Unmap(p.span(top.region, first, end)); err != nil {
			return err
		}
		p.vacate(top.region, first, end)
		victims = victims[length:]
	}
	return nil
}
