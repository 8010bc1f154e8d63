package pool

import (
	"errors"
	"math"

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

	window      window
	smallBlocks bool // some block in it is shorter than a wide page
}

// Freeze stops the pool handing out memory.
func (p *Pool) Freeze() {
	p.mu.Lock()
	defer p.pages().unlock()
	p.setFrozen(true)
	for _, a := range p.arenas() {
		a.Mu.Lock()
		for b := range a.blocks() {
			b.Backed = 0
		}
		a.Mu.Unlock()
	}
}

func (p *Pool) setFrozen(frozen bool) {
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	p.frozen = frozen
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

func (p *paged) extentSlots() int { return max(extentSize/p.cfg.PageSize, 1) }

// liveExtents keeps each region's in the order of their addresses. It needs Pool.mu.
func (p *paged) liveExtents() (extents []Extent) {
	most := p.extentSlots()
	add := func(w window) {
		for i := w.first; i < w.end; i++ {
			var last *Extent
			if n := len(extents); n > 0 && extents[n-1].window.region == w.region {
				last = &extents[n-1]
			}
			switch {
			case last != nil && i < last.window.end: // shared with the block before
			case last != nil && i == last.window.end && i-last.window.first < most:
				last.window.end, last.Size = i+1, last.Size+p.cfg.PageSize
			default:
				one := window{w.region, i, i + 1}
				addr, size := p.addresses(one)
				extents = append(extents, Extent{Addr: addr, Size: size, window: one})
			}
			if w.end-w.first < wideSlots {
				extents[len(extents)-1].smallBlocks = true
			}
		}
	}
	for _, b := range p.allBlocks() {
		if b.State == InUse {
			add(p.windowOf(p.shared.regionOf(b.Addr), b.Addr, b.Size))
		}
	}
	for _, s := range p.allSpans() {
		add(window{s.region, 0, s.held()})
	}
	return extents
}

// Drop gives the pages of an extent back to the device, once those of the earlier extents may go too. A wide page
// goes with the extent that it ends in.
func (p *Pool) Drop(e Extent) error {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	w := e.window
	pages.vacate(window{w.region, w.placeAt(w.first).first, w.placeAt(w.end).first})
	return pages.releaseAllSpares()
}

// DropAll gives every page back to the device. What it cannot unmap stays mapped, and Refill uses it.
func (p *Pool) DropAll() error {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	for r := range pages.allRegions() {
		pages.vacate(window{r, 0, len(r.slots)})
	}
	return pages.releaseAllSpares()
}

func (p *paged) releaseAllSpares() error {
	spares, _ := p.finishedSpares(math.MaxInt)
	return p.releasePages(spares)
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
		pages.reattach(e.window, nil)
		unmade += e.window.missing()
	}
	// All the room is claimed at once, so that two pools that wake together cannot each get half.
	room, refusal := pages.roomFor(unmade)
	if room < unmade || !p.cfg.Account.Charge(unmade*p.cfg.PageSize) {
		return &Shortage{Lack: max(unmade-room, 1) * p.cfg.PageSize, Refusal: refusal}
	}
	return pages.fill(extents, unmade, []int{wideSlots}, mapped)
}

// RefillExtent is Refill for one of the Live extents. It is for an owner who gets the room piece by piece, and has made
// sure of it all in another way. After a *Shortage it can be called again.
//
// The room comes from a process that is copying its own memory out, during which the driver takes a millisecond to map
// each page, whatever its size. So an extent of large blocks gets a single page.
func (p *Pool) RefillExtent(e Extent) error {
	pages := p.pages()
	p.mu.Lock()
	defer pages.unlock()
	pages.reattach(e.window, nil)
	unmade := e.window.missing()
	if !p.cfg.Account.Charge(unmade * p.cfg.PageSize) {
		return &Shortage{Lack: unmade * p.cfg.PageSize}
	}
	widths := []int{wideSlots}
	if whole := pages.extentSlots(); whole > wideSlots && !e.smallBlocks {
		widths = []int{whole, wideSlots}
	}
	err := pages.fill([]Extent{e}, unmade, widths, func(Extent) error { return nil })
	if err != nil {
		_ = pages.releaseAllSpares() // The first error says more.
	}
	return err
}

// fill makes and maps the pages that the extents lack, whose memory the caller has charged. It tries wide pages of each
// of the widths first.
func (p *paged) fill(extents []Extent, unmade int, widths []int, mapped func(Extent) error) error {
	defer func() { p.cfg.Account.Refund(unmade * p.cfg.PageSize) }()
	for _, e := range extents {
		for _, width := range widths {
			if e.window.First == nil || p.cfg.Account.Limited() { // A span's pages must be able to go one by one.
				break
			}
			filled, err := p.mapWide(e.window, width, unmade)
			if unmade -= filled; err != nil {
				return err
			}
		}
		for range e.window.missing() {
			_, err := p.createPage(1)
			if errors.Is(err, driver.ErrOutOfMemory) {
				return &Shortage{Lack: unmade * p.cfg.PageSize, Refusal: err}
			}
			if err != nil {
				return err
			}
			unmade--
		}
		if err := p.populate(e.window, nil); err != nil {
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
	for _, a := range p.arenas() {
		a.Mu.Lock()
		for b := range a.blocks() {
			pages.measureBacked(p.shared.regionOf(b.Addr), b)
		}
		a.Mu.Unlock()
	}
	p.setFrozen(false)
}
