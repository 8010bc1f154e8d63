package pool

import (
	"errors"
	"iter"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// A paged pool goes to sleep by Freeze, Drop and DropAll, and wakes by Refill and Thaw. While it is frozen it hands
// out nothing and unmaps nothing by itself, so its owner can copy pages in the background. Frees still work, which
// only ever shrinks the set of live pages.

// ErrAsleep is the error of a frozen pool.
var ErrAsleep = errors.New("the allocator is asleep; Wake it first")

// extentSize is short enough that mapping one extent overlaps copying another, and long enough that calls are few.
const extentSize = 32 * bytesize.MiB

// Extent is a run of pages that live blocks touch.
type Extent struct {
	Addr uintptr
	Size int

	region     *region
	first, end int
}

// Freeze stops the pool handing out memory.
func (p *Pool) Freeze() {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	pages.frozen = true
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		for _, r := range a.regions() {
			for b := range r.first.Onward() {
				b.Backed = 0
			}
		}
		a.Mu.Unlock()
	}
}

// SetCopying notes the end of the owner's copies to or from the pages, which Marks covers from then on.
func (p *Pool) SetCopying(end timeline.Mark) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pages().copying = end
}

// Copying is what SetCopying last noted.
func (p *Pool) Copying() timeline.Mark {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pages().copying
}

func (p *paged) isFrozen() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.frozen
}

// Live is the pages that Refill would map now. It leaves out pending blocks: once the work from before the Freeze has
// finished, whatever they wait for does not touch them.
func (p *Pool) Live() []Extent {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pages().liveExtents()
}

// liveExtents keeps each region's in the order of their addresses. It needs Pool.mu.
func (p *paged) liveExtents() (extents []Extent) {
	most := max(extentSize/p.cfg.PageSize, 1)
	add := func(r *region, first, end int) {
		for i := first; i < end; i++ {
			var last *Extent
			if n := len(extents); n > 0 && extents[n-1].region == r {
				last = &extents[n-1]
			}
			switch {
			case last != nil && i < last.end: // shared with the block before
			case last != nil && i == last.end && last.end-last.first < most:
				last.end, last.Size = last.end+1, last.Size+p.cfg.PageSize
			default:
				addr, size := p.span(r, i, i+1)
				extents = append(extents, Extent{addr, size, r, i, i + 1})
			}
		}
	}
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		pending := a.pendingBlocks()
		for _, r := range a.regions() {
			for b := range r.first.Onward() {
				if first, end := p.pagesTouched(r, b.Addr, b.Size); !b.IsFree() && !pending[b] {
					add(r, first, end)
				}
			}
		}
		a.Mu.Unlock()
	}
	for _, s := range p.allSpans() {
		add(s.region, 0, s.held())
	}
	return extents
}

// Drop gives the pages of an extent back to the device, once those of the earlier extents may go too. A wide page
// goes with the extent that it ends in.
func (p *Pool) Drop(e Extent) error {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	first, _ := e.region.pageAt(e.first)
	end, _ := e.region.pageAt(e.end)
	err := pages.clear(e.region, first, end)
	pages.releaseSpare(len(pages.spare))
	return err
}

// DropAll gives every page back to the device. What it cannot unmap stays mapped, and Refill uses it.
func (p *Pool) DropAll() (err error) {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	for r := range pages.allRegions() {
		err = errors.Join(err, pages.clear(r, 0, len(r.slots)))
	}
	pages.releaseSpare(len(pages.spare))
	return err
}

func (p *paged) allRegions() iter.Seq[*region] {
	return func(yield func(*region) bool) {
		for _, a := range *p.arenas.Load() {
			for _, r := range a.regions() {
				if !yield(r) {
					return
				}
			}
		}
		for _, s := range p.allSpans() {
			if !yield(s.region) {
				return
			}
		}
	}
}

// Refill maps new pages under the live blocks, and calls mapped for each extent as soon as it is usable. Its error is
// a *Shortage when they do not fit. After any error, call DropAll.
func (p *Pool) Refill(mapped func(Extent) error) error {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	extents := pages.liveExtents()
	unmade := 0
	for _, e := range extents {
		unmade += e.region.countAbsent(e.first, e.end)
	}
	// All the room is claimed at once, so that two pools that wake together cannot each get half.
	room, refusal := pages.roomFor(unmade)
	if room < unmade || !p.cfg.Account.Charge(unmade*p.cfg.PageSize) {
		return &Shortage{Lack: max(unmade-room, 1) * p.cfg.PageSize, Refusal: refusal}
	}
	defer func() { p.cfg.Account.Refund(unmade * p.cfg.PageSize) }()
	for _, e := range extents {
		// A span's pages must be able to go one by one.
		if e.region.first != nil && !p.cfg.Account.Limited() {
			filled, err := pages.mapWide(e.region, e.first, e.end, unmade)
			if unmade -= filled; err != nil {
				return err
			}
		}
		for range e.region.countAbsent(e.first, e.end) {
			page, err := pages.vm.CreatePage(p.cfg.PageSize)
			if errors.Is(err, driver.ErrOutOfMemory) {
				return &Shortage{Lack: unmade * p.cfg.PageSize, Refusal: err}
			}
			if err != nil {
				return err
			}
			pages.spare, unmade = append(pages.spare, page), unmade-1
		}
		if err := pages.populate(e.region, e.first, e.end); err != nil {
			return err
		}
		if err := mapped(e); err != nil {
			return err
		}
	}
	p.cfg.Account.Confirm()
	return nil
}

// Thaw ends a Freeze, once every live page is mapped.
func (p *Pool) Thaw() {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	pages.frozen = false
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		for _, r := range a.regions() {
			for b := range r.first.Onward() {
				pages.measureBacked(r, b)
			}
		}
		a.Mu.Unlock()
	}
}
