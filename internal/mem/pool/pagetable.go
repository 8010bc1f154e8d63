package pool

import (
	"iter"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// slot is the place for one page in a region.
type slot struct {
	page  driver.Page
	state slotState
	wide  bool
	part  uint8 // of a wide page
	// leaving is set on a page inside a free block that is wanted elsewhere. It counts as not backed, so only the
	// slow path can hand it out again, and until then ticket stays the last use of it however the block's stamp moves.
	leaving bool
	ticket  uint64
}

type slotState uint8

const (
	absent   slotState = iota
	noAccess           // mapped, but the grant has not been made or has failed
	usable
)

func (s *slot) mapped() bool { return s.state != absent }

func (s *slot) backs() bool { return s.state == usable && !s.leaving }

// pagesTouched is the slots that any of the bytes lie in.
func (p *paged) pagesTouched(r *region, addr uintptr, size int) (first, end int) {
	offset := int(addr - r.addr)
	return offset / p.cfg.PageSize, (offset + size + p.cfg.PageSize - 1) / p.cfg.PageSize
}

// pagesInside is the slots of the table that lie wholly in b.
func (p *paged) pagesInside(r *region, b *tlsf.Block) (first, end int) {
	offset := int(b.Addr - r.addr)
	return (offset + p.cfg.PageSize - 1) / p.cfg.PageSize, min((offset+b.Size)/p.cfg.PageSize, len(r.slots))
}

func (p *paged) span(r *region, first, end int) (addr uintptr, size int) {
	return r.addr + uintptr(first*p.cfg.PageSize), (end - first) * p.cfg.PageSize
}

func (r *region) countAbsent(first, end int) int {
	count := end - first
	for i := first; i < min(end, len(r.slots)); i++ {
		if r.slots[i].mapped() {
			count--
		}
	}
	return count
}

func (r *region) extend(end int) {
	if more := end - len(r.slots); more > 0 {
		r.slots = append(r.slots, make([]slot, more)...)
	}
}

// runs visits the longest runs of slots that match, as first and end.
func (r *region) runs(first, end int, match func(*slot) bool) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for start := first; start < end; start++ {
			stop := start
			for stop < end && match(&r.slots[stop]) {
				stop++
			}
			if stop > start && !yield(start, stop) {
				return
			}
			start = stop
		}
	}
}

// populate makes slots usable, filling the absent ones from the spare pages. What a failure leaves mapped is
// ordinary idle pages.
func (p *paged) populate(r *region, first, end int) error {
	r.extend(end)
	// Access is granted to whole pages.
	first, _ = r.pageAt(first)
	_, end = r.pageAt(end - 1)
	for i := first; i < end; i++ {
		s := &r.slots[i]
		s.leaving = false
		if s.mapped() {
			continue
		}
		// Oldest first: pages mapped in the order of their making merge into one mapping on the host device.
		addr, size := p.span(r, i, i+1)
		if err := p.vm.Map(addr, size, p.spare[0]); err != nil {
			return err
		}
		*s, p.spare = slot{page: p.spare[0], state: noAccess}, p.spare[1:]
	}
	for start, stop := range r.runs(first, end, func(s *slot) bool { return s.state == noAccess }) {
		if err := p.vm.Grant(p.span(r, start, stop)); err != nil {
			return err
		}
		for i := start; i < stop; i++ {
			r.slots[i].state = usable
		}
	}
	return nil
}

// clear unmaps and vacates whatever is in the slots, which cut no wide page.
func (p *paged) clear(r *region, first, end int) error {
	for start, stop := range r.runs(first, min(end, len(r.slots)), (*slot).mapped) {
		if err := p.vm.Unmap(p.span(r, start, stop)); err != nil {
			return err
		}
		p.vacate(r, start, stop)
	}
	return nil
}

// vacate empties slots that have just been unmapped. Their pages become spare, or go back to the device if they are
// wide.
func (p *paged) vacate(r *region, first, end int) {
	for i := first; i < end; i++ {
		switch s := r.slots[i]; {
		case !s.wide:
			p.spare = append(p.spare, s.page)
		case s.part == 0:
			p.releasePage(s.page)
			p.cfg.Account.Refund(wideSlots * p.cfg.PageSize)
		}
		r.slots[i] = slot{}
	}
}

// measureBacked sets b.Backed from the page table. The caller holds the arena's lock.
func (p *paged) measureBacked(r *region, b *tlsf.Block) {
	i, end := p.pagesTouched(r, b.Addr, b.Size)
	for i < min(end, len(r.slots)) && r.slots[i].backs() {
		i++
	}
	b.Backed = min(max(i*p.cfg.PageSize-int(b.Addr-r.addr), 0), b.Size)
}
