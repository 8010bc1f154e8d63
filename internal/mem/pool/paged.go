package pool

import (
	"container/list"
	"errors"
	"iter"
	"math"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/invariants"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// A heap fragments least as one range, so it gets a roomy one while the device's pools have reserved less than
// roomyShare of the process's 128 TiB. After that, ranges start modest and double.
const (
	roomyShare  = 8 * bytesize.TiB
	roomyMax    = 256 * bytesize.GiB
	modestRange = 256 * bytesize.MiB
)

// paged backs addresses with pages that can move. Its pages are under Pool.mu.
type paged struct {
	*Pool
	vm    driver.VirtualMemory
	spare list.List    // of the pages that serve nowhere, oldest first
	stale atomic.Int64 // slots; written under Pool.mu
	scan  idleScan
	// movesPaidAt is when the moves of a crowded pool so far will have been earned.
	movesPaidAt uint64
	// copying is the end of the last copies that a sleep or a wake queued.
	copying timeline.Mark
	checks  invariants.Pacer

	spansMu lockrank.Mutex[lockrank.Spans] // taken last of all, so that a free need not wait for a mapping
	spans   map[*Span]struct{}
	slack   list.List // of the spans with pages to give up; those that were found busy come last
}

// pages is nil for a chunked pool.
func (p *Pool) pages() *paged {
	pages, _ := p.backing.(*paged)
	return pages
}

func (p *paged) grow(r *request) (Piece, error) {
	p.pollSpans(spanInquiries)
	switch {
	case r.from == graphs:
		p.pollHazards(maxInquiries)
	case r.stream != nil && p.stale.Load() > 0:
		r.stream.Now().Poll() // A stale slot can take another page only once its own work has finished.
	}
	p.mu.Lock()
	defer p.unlock()
	if p.frozen {
		return Piece{}, ErrAsleep
	}
	if err := p.reapSpans(spanInquiries); err != nil {
		return Piece{}, err
	}
	switch r.from {
	case graphs:
		return p.growGraph(r)
	case small:
		p.reclaimFrontier()
	}
	if p.stale.Load() > 0 || p.cfg.Account.Prospect()+p.spare.Len()*p.cfg.PageSize < r.size {
		if err := p.limitStale(); err != nil {
			return Piece{}, err
		}
		// The cheapest place may need more pages than the tightest, since it shares none with its neighbours.
		for _, fresh := range [...]bool{false, true} {
			if b := p.carveCheapest(r, fresh); b != nil {
				if piece, err := p.backPiece(r, b); !errors.Is(err, driver.ErrOutOfMemory) {
					return piece, err
				}
			}
		}
	}
	b, err := p.carve(r, r.size)
	if err != nil {
		return Piece{}, err
	}
	return p.backPiece(r, b)
}

// backPiece puts pages behind a block that has just been carved, or frees it again.
func (p *paged) backPiece(r *request, b *tlsf.Block) (Piece, error) {
	region := p.shared.regionOf(b.Addr)
	stamp, err := p.back(p.windowOf(region, b.Addr, b.Size), r.stream, false)

	r.lock()
	defer r.unlock()
	if right := b.Right(); right != nil && right.IsFree() {
		p.measureBacked(region, right)
	}
	if err != nil {
		p.measureBacked(region, b)
		p.shared.Put(b, r.from, r.stream, b.Stamp)
		return Piece{}, err
	}
	b.Backed, b.Stamp = b.Size, max(b.Stamp, stamp)
	return p.handOut(r, r.from, b, true)
}

// back puts pages behind a window that stream may use now, and returns the ticket of its last work on any of them.
// With idleFirst, the large class's idle pages are taken before new ones.
func (p *paged) back(w window, stream *timeline.Timeline, idleFirst bool) (stamp uint64, err error) {
	w.extend(w.end)
	for i := w.first; i < w.end; i++ {
		if s := &w.slots[i]; s.serves() && stops(s.page.lastUse, stream) {
			return 0, waitFor(s.page.lastUse)
		}
	}
	p.reattach(w, stream)
	sources := []Class{graphs, large}
	if !idleFirst {
		sources = sources[:1]
	}
	if err := p.takeIdle(w, stream, sources); err != nil {
		return 0, err
	}
	crowded, err := p.moveStranded(w, stream)
	if err == nil && !crowded { // Wide pages cannot move behind unfinished work.
		err = p.growWide(w)
	}
	if err != nil {
		return 0, err
	}
	if err := p.gather(w, stream); err != nil {
		return 0, err
	}
	if err := p.populate(w, stream); err != nil {
		return 0, err
	}
	for i := w.first; i < w.end; i++ {
		if use := w.slots[i].page.lastUse; !use.Known() {
			stamp = max(stamp, use.Ticket)
		}
	}
	return stamp, nil
}

// waitFor is the shortage of a request that only the work before a mark keeps from its pages.
func waitFor(m timeline.Mark) *Shortage {
	return &Shortage{Forecast: Forecast{Marks: []timeline.Mark{m}}}
}

// carve takes the best fit that the request's stream may use, backed or not. No page under a taken block is moved. If
// the process is short of addresses, it settles for a block of the least size.
func (p *paged) carve(r *request, least int) (*tlsf.Block, error) {
	shared := p.shared
	shared.Mu.Lock()
	h, best := p.bestFit(r)
	if best != nil && shared.hazards.blocker(best, r.size, r.stream) == nil {
		defer shared.Mu.Unlock()
		return shared.takeAt(h, best, best.Addr, r.size, r.stream), nil
	}
	if h != nil {
		for b := range h.Fits(r.size) {
			if addr := shared.hazards.firstGap(b, r.size, r.stream); addr != 0 {
				defer shared.Mu.Unlock()
				return shared.takeAt(h, b, addr, r.size, r.stream), nil
			}
		}
	}
	shared.Mu.Unlock()

	region, err := p.reserveRange(p.rangeSize(h, r.size), least)
	if err != nil {
		return nil, err
	}
	shared.Mu.Lock()
	defer shared.Mu.Unlock()
	b := shared.addRegion(r.from, region, 0)
	h = shared.heaps[r.from]
	h.Take(h.Release(b), min(r.size, region.size))
	return b, nil
}

func (p *paged) rangeSize(h *heap, need int) int {
	size := 0
	if h != nil {
		for _, r := range h.regions {
			size += r.size
		}
	}
	size = min(max(size, modestRange), roomyMax)
	if p.cfg.Addresses.Load() < roomyShare {
		size = max(size, min(2*min(p.cfg.Device.Info().Memory, roomyMax), roomyMax))
	}
	return max(size, need)
}

// reserveRange settles for the least size where the process is short of addresses.
func (p *paged) reserveRange(wanted, least int) (*region, error) {
	size := bytesize.RoundUp(wanted, p.cfg.PageSize)
	addr, err := p.vm.Reserve(size)
	if least = bytesize.RoundUp(least, p.cfg.PageSize); errors.Is(err, driver.ErrOutOfMemory) && least < size {
		size = least
		addr, err = p.vm.Reserve(size)
	}
	if errors.Is(err, driver.ErrOutOfMemory) {
		return nil, &Shortage{Lack: size, Refusal: err}
	}
	if err != nil {
		return nil, err
	}
	p.cfg.Addresses.Add(int64(size))
	return &region{addr: addr, size: size}, nil
}

func (p *paged) unreserveRange(r *region) {
	p.cfg.Releases.Do(func() error { return p.vm.Unreserve(r.addr, r.size) })
	p.cfg.Addresses.Add(-int64(r.size))
}

func (p *paged) reserve(size int) error {
	p.mu.Lock()
	defer p.unlock()
	return p.gather(window{&region{}, 0, p.pagesFor(size)}, nil)
}

func (p *paged) trim(size int) (Forecast, error) {
	p.mu.Lock()
	defer p.unlock()
	if p.frozen {
		return Forecast{}, nil
	}
	if err := p.reapSpans(math.MaxInt); err != nil {
		return Forecast{}, err
	}
	count := p.pagesFor(max(size, 0))
	victims, slots := p.finishedSpares(count)
	p.shared.Mu.Lock()
	for _, page := range p.findIdle(nil, allClasses) {
		if slots >= count {
			break
		}
		p.detach(page)
		victims, slots = append(victims, page), slots+page.slots
	}
	p.shared.Mu.Unlock()
	err := p.releasePages(victims)
	if err == nil && slots < count {
		err = p.unmapStale()
	}
	p.dropEmptyRanges()
	return Forecast{}, err
}

func (p *paged) dropEmptyRanges() {
	for h, r := range p.shared.regions() {
		if r.shrinkTable(); len(r.slots) > 0 {
			continue
		}
		p.shared.Mu.Lock()
		idle := p.shared.idle(r)
		if idle {
			p.shared.removeRegion(h, r)
		}
		p.shared.Mu.Unlock()
		if idle {
			p.unreserveRange(r)
		}
	}
}

// marks covers the work on pages that no block or hazard accounts for.
func (p *paged) marks() []timeline.Mark {
	marks := p.spanMarks(math.MaxInt)
	p.mu.Lock()
	defer p.mu.Unlock()
	for page := range p.allPages() {
		if !page.lastUse.Known() {
			marks = append(marks, page.lastUse)
		}
	}
	return append(marks, p.copying)
}

// addUnfinishedPages adds the pages that serve no block, and that stream cannot have yet.
func (p *paged) addUnfinishedPages(forecast *Forecast, stream *timeline.Timeline) {
	p.addSpanForecast(forecast)
	p.mu.Lock()
	defer p.mu.Unlock()
	for page := range p.allPages() {
		if stops(page.lastUse, stream) {
			forecast.await(page.lastUse)
		}
	}
}

func (p *paged) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	pages := slices.Collect(p.allPages())
	for r := range p.allRegions() {
		p.destroyRegion(r)
	}
	for _, page := range pages {
		p.destroyPage(page)
	}
	p.spare.Init()
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	clear(p.spans)
	p.slack.Init()
}

// destroyRegion unmaps a region and gives up its addresses. Nothing is using them.
func (p *paged) destroyRegion(r *region) {
	var stuck []window
	for first, end := range r.runs(0, len(r.slots), (*slot).mapped) {
		if w := (window{r, first, end}); p.vm.Unmap(p.addresses(w)) != nil {
			stuck = append(stuck, w)
		}
	}
	r.slots = nil
	// Addresses may be given up only once nothing is mapped at them.
	p.cfg.Releases.Do(func() error {
		for ; len(stuck) > 0; stuck = stuck[1:] {
			if err := p.vm.Unmap(p.addresses(stuck[0])); err != nil {
				return err
			}
		}
		return p.vm.Unreserve(r.addr, r.size)
	})
	p.cfg.Addresses.Add(-int64(r.size))
}

func (p *paged) allRegions() iter.Seq[*region] {
	return func(yield func(*region) bool) {
		for _, r := range p.shared.regions() {
			if !yield(r) {
				return
			}
		}
		for _, s := range p.allSpans() {
			if !yield(s.region) {
				return
			}
		}
	}
}

// allPages visits each page once.
func (p *paged) allPages() iter.Seq[*page] {
	return func(yield func(*page) bool) {
		for e := p.spare.Front(); e != nil; e = e.Next() {
			if !yield(e.Value.(*page)) {
				return
			}
		}
		for r := range p.allRegions() {
			for i := range r.slots {
				if s := &r.slots[i]; s.serves() && s.page.home.first == i && !yield(s.page) {
					return
				}
			}
		}
	}
}
