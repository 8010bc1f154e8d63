package pool

import (
	"cmp"
	"container/list"
	"iter"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// page is device memory that the pool has reserved. It serves at one place at most, and may be mapped at others.
type page struct {
	handle driver.Page
	slots  int           // that it fills
	home   window        // where it serves; the zero value if it is spare
	spare  *list.Element // in paged.spare
	places []window      // where it is mapped
	// lastUse covers the work on it from before it came to its home, or became spare. That work was queued at another
	// address, so no hazard covers it.
	lastUse timeline.Mark
	idle    idleState
}

func (pg *page) wide() bool { return pg.slots > 1 }

// slot is the place for one page in a region.
type slot struct {
	page    *page // nil if nothing is mapped
	granted bool  // access to it has been
	stale   bool  // its page serves elsewhere, or is spare
	// lastUse covers the work at this address of a stale slot.
	lastUse timeline.Mark
}

func (s *slot) mapped() bool { return s.page != nil }

func (s *slot) serves() bool { return s.page != nil && !s.stale }

// backs reports whether any stream may be given the slot's addresses, as far as their hazards allow.
func (s *slot) backs() bool { return s.serves() && s.granted && s.page.lastUse.Known() }

// window is a run of a region's slots.
type window struct {
	*region
	first, end int
}

// windowOf is the slots that any of the bytes lie in.
func (p *paged) windowOf(r *region, addr uintptr, size int) window {
	offset := int(addr - r.addr)
	return window{r, offset / p.cfg.PageSize, (offset + size + p.cfg.PageSize - 1) / p.cfg.PageSize}
}

// inside is the slots of the table that lie wholly in b.
func (p *paged) inside(r *region, b *tlsf.Block) window {
	offset := int(b.Addr - r.addr)
	return window{r, (offset + p.cfg.PageSize - 1) / p.cfg.PageSize, min((offset+b.Size)/p.cfg.PageSize, len(r.slots))}
}

func (p *paged) addresses(w window) (addr uintptr, size int) {
	return w.addr + uintptr(w.first*p.cfg.PageSize), (w.end - w.first) * p.cfg.PageSize
}

func (p *paged) pagesFor(size int) int {
	return bytesize.RoundUp(size, p.cfg.PageSize) / p.cfg.PageSize
}

// missing counts the slots where no page serves.
func (w window) missing() int {
	count := w.end - w.first
	for i := w.first; i < min(w.end, len(w.slots)); i++ {
		if w.slots[i].serves() {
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

func (r *region) shrinkTable() {
	end := len(r.slots)
	for end > 0 && !r.slots[end-1].mapped() {
		end--
	}
	if r.slots = r.slots[:end]; end < cap(r.slots)/2 {
		r.slots = slices.Clone(r.slots)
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

// attach makes a spare page serve at a place where it is mapped.
func (p *paged) attach(pg *page, at window) {
	p.spare.Remove(pg.spare)
	pg.home, pg.spare = at, nil
	for i := at.first; i < at.end; i++ {
		at.slots[i].stale, at.slots[i].lastUse = false, timeline.Mark{}
	}
	p.stale.Add(int64(at.first - at.end))
}

// makeSpare ends a page's service, and leaves it mapped.
func (p *paged) makeSpare(pg *page, lastUse timeline.Mark) {
	at := pg.home
	for i := at.first; i < at.end; i++ {
		at.slots[i].stale, at.slots[i].lastUse = true, lastUse
	}
	p.stale.Add(int64(at.end - at.first))
	pg.home, pg.spare, pg.lastUse = window{}, p.spare.PushBack(pg), lastUse
}

// placeAt is the mapping of a page that slot i of r is part of.
func (r *region) placeAt(i int) window {
	if i < len(r.slots) && r.slots[i].mapped() && r.slots[i].page.wide() {
		return r.slots[i].page.places[0]
	}
	return window{r, i, i + 1}
}

// reattach brings back the spare pages that are still mapped in a window, which takes no driver call.
func (p *paged) reattach(w window, stream *timeline.Timeline) {
	for i := w.first; i < min(w.end, len(w.slots)) && p.stale.Load() > 0; i++ {
		if s := &w.slots[i]; s.stale && s.page.spare != nil && !stops(s.page.lastUse, stream) {
			p.attach(s.page, w.placeAt(i))
		}
	}
}

// mapPage maps a spare page at an empty place, and has it serve there.
func (p *paged) mapPage(pg *page, at window) error {
	addr, size := p.addresses(at)
	if err := p.vm.Map(addr, size, pg.handle); err != nil {
		return err
	}
	for i := at.first; i < at.end; i++ {
		at.slots[i] = slot{page: pg}
	}
	pg.places = append(pg.places, at)
	p.stale.Add(int64(at.end - at.first))
	p.attach(pg, at)
	return nil
}

// populate makes a window usable, with the spare pages that gather has seen to. What a failure leaves mapped is ordinary
// idle pages.
func (p *paged) populate(w window, stream *timeline.Timeline) error {
	w.extend(w.end)
	var replaced []window
	for i := w.first; i < w.end; i++ {
		if w.slots[i].stale {
			replaced = append(replaced, w.placeAt(i))
		}
	}
	if err := p.unmap(slices.Compact(replaced)); err != nil {
		return err
	}
	// Oldest first: pages mapped in the order of their making merge into one mapping on the host device.
	next := p.spare.Front()
	for i := w.first; i < w.end; i++ {
		if w.slots[i].mapped() {
			continue
		}
		for !next.Value.(*page).fits(stream) {
			next = next.Next()
		}
		pg := next.Value.(*page)
		if next = next.Next(); len(pg.places) > 0 {
			p.pageMoves.Add(1)
		}
		if err := p.mapPage(pg, window{w.region, i, i + 1}); err != nil {
			return err
		}
	}
	// Access is granted to whole pages.
	for first, end := range w.runs(w.placeAt(w.first).first, w.placeAt(w.end-1).end, func(s *slot) bool { return !s.granted }) {
		if err := p.vm.Grant(p.addresses(window{w.region, first, end})); err != nil {
			return err
		}
		for i := first; i < end; i++ {
			w.slots[i].granted = true
		}
	}
	return nil
}

// fits reports whether a spare page can fill a slot for stream now.
func (pg *page) fits(stream *timeline.Timeline) bool { return !pg.wide() && !stops(pg.lastUse, stream) }

// unmap removes stale mappings whose work has finished, with one call for each run of neighbours.
func (p *paged) unmap(places []window) error {
	slices.SortFunc(places, func(a, b window) int { return cmp.Or(cmp.Compare(a.addr, b.addr), a.first-b.first) })
	for len(places) > 0 {
		run, count := places[0], 1
		for ; count < len(places) && places[count].region == run.region && places[count].first == run.end; count++ {
			run.end = places[count].end
		}
		if err := p.vm.Unmap(p.addresses(run)); err != nil {
			return err
		}
		for _, at := range places[:count] {
			pg := at.slots[at.first].page
			pg.places = slices.DeleteFunc(pg.places, func(other window) bool { return other == at })
		}
		clear(run.slots[run.first:run.end])
		p.stale.Add(int64(run.first - run.end))
		places = places[count:]
	}
	return nil
}

// releasePages gives spare pages, whose work has finished, back to the device. Those that it cannot unmap stay spare.
func (p *paged) releasePages(pages []*page) error {
	var places []window
	for _, pg := range pages {
		places = append(places, pg.places...)
	}
	err := p.unmap(places)
	for _, pg := range pages {
		if len(pg.places) == 0 {
			p.spare.Remove(pg.spare)
			p.destroyPage(pg)
		}
	}
	return err
}

func (p *paged) destroyPage(pg *page) {
	p.cfg.Account.Release(pg.slots*p.cfg.PageSize, func() error { return p.vm.ReleasePage(pg.handle) }, p.cfg.Releases)
}

// finishedSpares picks spare pages with no work on them, newest first, until they fill count slots.
func (p *paged) finishedSpares(count int) (pages []*page, slots int) {
	for e := p.spare.Back(); e != nil && slots < count; e = e.Prev() {
		if pg := e.Value.(*page); pg.lastUse.Known() {
			pages, slots = append(pages, pg), slots+pg.slots
		}
	}
	return pages, slots
}

// vacate makes spare the pages that serve in a window, which cuts no wide page. Their work has finished.
func (p *paged) vacate(w window) (places []window) {
	for i := w.first; i < min(w.end, len(w.slots)); i++ {
		if w.slots[i].serves() {
			p.makeSpare(w.slots[i].page, timeline.Mark{})
		}
		if w.slots[i].mapped() {
			places = append(places, w.placeAt(i))
		}
	}
	return slices.Compact(places)
}

// measureBacked sets b.Backed from the page table. The caller holds the lock of b's arena.
func (p *paged) measureBacked(r *region, b *tlsf.Block) {
	w := p.windowOf(r, b.Addr, b.Size)
	i := w.first
	for i < min(w.end, len(r.slots)) && r.slots[i].backs() {
		i++
	}
	b.Backed = min(max(i*p.cfg.PageSize-int(b.Addr-r.addr), 0), b.Size)
}
