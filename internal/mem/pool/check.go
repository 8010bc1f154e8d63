package pool

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/invariants"
)

// Check returns the first fault that it finds in the arena's heaps, hazards and pending frees. The caller holds Mu.
func (a *Arena) Check() error {
	for _, h := range a.heaps {
		if h == nil {
			continue
		}
		var ranges []tlsf.Range
		for _, r := range h.regions {
			if ranges = append(ranges, r.Range); r.First.Addr != r.addr || r.Last().End() != r.addr+uintptr(r.size) {
				return fmt.Errorf("the blocks of the region at %#x do not fill it", r.addr)
			}
		}
		leased := 0
		for _, l := range h.leases.Values() {
			ranges, leased = append(ranges, l.Range), leased+int(l.Last().End()-l.First.Addr)
		}
		if leased != h.leased {
			return fmt.Errorf("%d bytes are leased, and %d are counted", leased, h.leased)
		}
		if err := h.Check(ranges); err != nil {
			return err
		}
	}
	return cmp.Or(a.checkPending(), a.checkHazards())
}

func (a *Arena) checkPending() error {
	pending := 0
	for b := range a.pending.blocks() {
		if pending += b.Size; b.IsFree() {
			return fmt.Errorf("the block at %#x is both pending and free", b.Addr)
		}
	}
	if pending != a.pending.bytes {
		return fmt.Errorf("%d bytes are pending, and %d are counted", pending, a.pending.bytes)
	}
	return nil
}

func (a *Arena) checkHazards() error {
	if a.role != roleShared {
		return nil
	}
	listed := map[*hazard]bool{}
	for b := range a.blocks() {
		if !b.IsFree() {
			continue
		}
		from := b.Addr
		for z := range a.hazards.each(b.Stamp) {
			if z.from < from || z.to <= z.from || z.to > b.End() {
				return fmt.Errorf("a hazard of the free block at %#x is out of order, or outside it", b.Addr)
			}
			from, listed[z] = z.to, true
		}
	}
	for z := range a.allHazards() {
		if !listed[z] {
			return fmt.Errorf("the hazard at %#x belongs to no free block", z.from)
		}
	}
	return nil
}

// check returns the first fault that it finds in the page tables and the leases. The caller holds Pool.mu.
func (p *paged) check() error {
	slots, mappings := 0, 0
	for pg := range p.allPages() {
		if slots += pg.slots; (pg.spare == nil) == (pg.home == window{}) {
			return fmt.Errorf("page %#x is both spare and serving, or neither", pg.handle)
		}
		mappings += len(pg.places) * pg.slots
	}
	if charged := p.cfg.Account.Used(); charged != slots*p.cfg.PageSize {
		return fmt.Errorf("the pool has %d bytes of pages, and %d are charged", slots*p.cfg.PageSize, charged)
	}
	stale := 0
	for r := range p.allRegions() {
		for i := range r.slots {
			s := &r.slots[i]
			if !s.mapped() {
				continue
			}
			if mappings--; s.stale {
				stale++
			}
			if at := r.placeAt(i); !slices.Contains(s.page.places, at) || s.stale == (s.page.home == at) {
				return fmt.Errorf("page %#x serves in two places, or does not know where it is mapped", s.page.handle)
			}
		}
	}
	if mappings != 0 || stale != int(p.stale.Load()) {
		return fmt.Errorf("the pages list %d mappings too many, and %d stale slots are counted as %d", mappings, stale, p.stale.Load())
	}
	for _, a := range p.arenas() {
		if err := p.checkArena(a); err != nil {
			return err
		}
	}
	return nil
}

// checkArena sees to it that the warm path cannot hand out addresses with no page behind them, or another arena's.
func (p *paged) checkArena(a *Arena) error {
	a.lockBoth()
	defer a.unlockBoth()
	for b := range a.blocks() {
		w := p.windowOf(p.shared.regionOf(b.Addr), b.Addr, b.Backed)
		for i := w.first; i < w.end && b.IsFree() && b.Backed > 0; i++ {
			if i >= len(w.slots) || !w.slots[i].serves() || !w.slots[i].granted {
				return fmt.Errorf("the free block at %#x counts as backed where it has no page", b.Addr)
			}
		}
	}
	for _, h := range a.heaps {
		if h == nil {
			continue
		}
		for _, l := range h.leases.Values() {
			if b := l.block; b.IsFree() || !isLeased(b) || b.Addr != l.First.Addr || b.End() != l.Last().End() {
				return fmt.Errorf("the lease at %#x is not a leased block of the shared arena", l.First.Addr)
			}
		}
	}
	return a.Check()
}

// unlock frees Pool.mu after a change, and in a checked build checks the pool first.
func (p *paged) unlock() {
	if invariants.Enabled && p.checks.Due(p.cfg.Account.Used()/p.cfg.PageSize) {
		invariants.Must(p.check())
	}
	p.mu.Unlock()
}
