package pool

import (
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// What it takes to have a page serve in a slot, in the driver's time. Mapping takes a little longer than unmapping.
const (
	costMap     = 4
	costReplace = 7
	costNever   = 1 << 32
)

// carveCheapest takes the addresses for a request that take the fewest driver calls to back. With fresh, it takes ones
// at which nothing has been mapped. It returns nil if there are none that the stream may use.
func (p *paged) carveCheapest(r *request, fresh bool) *tlsf.Block {
	shared := p.shared
	shared.Mu.Lock()
	defer shared.Mu.Unlock()
	h := shared.heaps[r.from]
	if h == nil {
		return nil
	}
	p.findIdle(r.stream, allClasses)
	var best *tlsf.Block
	var bestAddr uintptr
	least := costNever
	for b := range h.Fits(r.size) {
		if addr, cost := p.cheapestIn(b, r, fresh); cost < least {
			best, bestAddr, least = b, addr, cost
		}
		if least == 0 {
			break
		}
	}
	if best == nil {
		return nil
	}
	return shared.takeAt(h, best, bestAddr, r.size, r.stream)
}

// cheapestIn tries the start of a free block, and each later start of a page.
func (p *paged) cheapestIn(b *tlsf.Block, r *request, fresh bool) (addr uintptr, least int) {
	region := p.shared.regionOf(b.Addr)
	w := p.windowOf(region, b.Addr, b.Size)
	w.end = min(w.end, max(len(region.slots), w.first)+p.pagesFor(r.size)+1)

	// sums[i] is the cost of the block's first i slots.
	p.scan.costs = append(p.scan.costs[:0], make([]int, w.end-w.first+1)...)
	sums := p.scan.costs
	for z := range p.shared.hazards.each(b.Stamp) {
		if z.stops(r.stream) {
			touched := p.windowOf(region, z.from, int(z.to-z.from))
			for i := touched.first; i < min(touched.end, w.end); i++ {
				sums[i-w.first+1] = costNever
			}
		}
	}
	for i := w.first; i < w.end; i++ {
		sums[i-w.first+1] += sums[i-w.first] + p.cost(region, i, r.stream, fresh)
	}

	least = costNever
	for at := b.Addr; at+uintptr(r.size) <= b.End(); {
		place := p.windowOf(region, at, r.size)
		if place.end > w.end {
			break
		}
		if cost := sums[place.end-w.first] - sums[place.first-w.first]; cost < least {
			addr, least = at, cost
		}
		at = region.addr + uintptr((place.first+1)*p.cfg.PageSize)
	}
	return addr, least
}

func (p *paged) cost(r *region, i int, stream *timeline.Timeline, fresh bool) int {
	if i >= len(r.slots) || !r.slots[i].mapped() {
		if int(p.stale.Load()) > p.staleLimit() {
			return costNever
		}
		return costMap
	}
	switch s := &r.slots[i]; {
	case s.serves() && stops(s.page.lastUse, stream), s.stale && fresh && !s.lastUse.Known():
		return costNever
	case s.serves(), p.isIdle(s.page), s.page.spare != nil && !stops(s.page.lastUse, stream):
		return 0
	case !s.lastUse.Known():
		return costNever
	}
	return costReplace
}
