package pool

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/invariants"
)

// Check returns the first fault that it finds in the arena's heaps and pending frees. The caller holds Mu.
func (a *Arena) Check() error {
	for _, h := range a.heaps {
		if h == nil {
			continue
		}
		firsts := make([]*tlsf.Block, len(h.regions))
		for i, r := range h.regions {
			size := 0
			for b := range r.first.Onward() {
				size += b.Size
			}
			if firsts[i] = r.first; r.first.Addr != r.addr || size != r.size {
				return fmt.Errorf("the blocks of the region at %#x do not fill it", r.addr)
			}
		}
		if err := h.Check(firsts); err != nil {
			return err
		}
	}
	pending := 0
	for b := range a.pendingBlocks() {
		if pending += b.Size; b.IsFree() {
			return fmt.Errorf("the block at %#x is both pending and free", b.Addr)
		}
	}
	if pending != a.pendingBytes {
		return fmt.Errorf("%d bytes are pending, and %d are counted", pending, a.pendingBytes)
	}
	return nil
}

// check returns the first fault that it finds in the page tables. The caller holds Pool.mu.
func (p *paged) check() error {
	owners := map[driver.Page]bool{}
	own := func(page driver.Page) error {
		if owners[page] {
			return fmt.Errorf("page %#x is in two places", page)
		}
		owners[page] = true
		return nil
	}
	slots := len(p.spare)
	for _, page := range p.spare {
		if err := own(page); err != nil {
			return err
		}
	}
	for r := range p.allRegions() {
		for _, s := range r.slots {
			if !s.mapped() {
				continue
			}
			if slots++; s.part == 0 {
				if err := own(s.page); err != nil {
					return err
				}
			}
		}
	}
	if charged := p.cfg.Account.Used(); charged != slots*p.cfg.PageSize {
		return fmt.Errorf("the pool has %d bytes of pages, and %d are charged", slots*p.cfg.PageSize, charged)
	}
	for _, a := range *p.arenas.Load() {
		if err := p.checkBacked(a); err != nil {
			return err
		}
	}
	return nil
}

// checkBacked sees to it that the warm path cannot hand out addresses with no page behind them.
func (p *paged) checkBacked(a *Arena) error {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for _, r := range a.regions() {
		for b := range r.first.Onward() {
			first, end := p.pagesTouched(r, b.Addr, b.Backed)
			for i := first; i < end && b.IsFree() && b.Backed > 0; i++ {
				if i >= len(r.slots) || !r.slots[i].backs() {
					return fmt.Errorf("the free block at %#x counts as backed where it has no page", b.Addr)
				}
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
