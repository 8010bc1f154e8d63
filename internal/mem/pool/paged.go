package pool

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/invariants"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// A large heap fragments least as one range, so it gets a roomy one while the device's pools have reserved less
// than roomyShare of the process's 128 TiB. After that, and for small heaps, ranges start modest and double.
const (
	roomyShare  = 4 * bytesize.TiB
	roomyMax    = 256 * bytesize.GiB
	modestRange = 256 * bytesize.MiB
)

// paged backs addresses with pages that can move. Its pages are under Pool.mu.
type paged struct {
	*Pool
	vm     driver.VirtualMemory
	spare  []driver.Page // reserved, and mapped nowhere
	frozen bool
	checks invariants.Pacer
	// copying is the end of the last copies that a sleep or a wake queued.
	copying timeline.Mark

	spansMu lockrank.Mutex[lockrank.Spans] // taken last of all, so that a free need not wait for a mapping
	spans   []*Span
}

// pages is nil for a chunked pool.
func (p *Pool) pages() *paged {
	pages, _ := p.backing.(*paged)
	return pages
}

func (p *paged) grow(a *Arena, size int) (Piece, error) {
	p.pollSpans()
	p.mu.Lock()
	defer p.unlock()
	if p.frozen {
		return Piece{}, ErrAsleep
	}
	piece, err := p.carve(a, size)
	if err != nil {
		return Piece{}, err
	}
	r := a.heaps[piece.Class].regionOf(piece.Block)
	first, end := p.pagesTouched(r, piece.Block.Addr, size)

	missing := r.countAbsent(first, end)
	if (missing-len(p.spare))*p.cfg.PageSize > max(p.cfg.Account.Room(), 0) {
		// A worse fit that has its pages is cheaper than moving some.
		a.Mu.Lock()
		other, _ := a.takeBacked(piece.Class, size, true, timeline.Mark{})
		if other.Block != nil {
			a.Put(piece.Block, piece.Class, false)
		}
		a.Mu.Unlock()
		if other.Block != nil {
			return other, nil
		}
	}
	err = p.back(r, first, end, a)

	a.Mu.Lock()
	defer a.Mu.Unlock()
	p.measureBacked(r, piece.Block)
	if right := piece.Block.Right(); right != nil && right.IsFree() {
		p.measureBacked(r, right)
	}
	if err != nil {
		a.Put(piece.Block, piece.Class, false)
		return Piece{}, err
	}
	return piece, nil
}

// back puts usable pages behind the slots.
func (p *paged) back(r *region, first, end int, home *Arena) error {
	if err := p.reapSpans(); err != nil {
		return err
	}
	if err := p.growWide(r, first, end); err != nil {
		return err
	}
	if err := p.gather(r.countAbsent(first, end), home); err != nil {
		return err
	}
	return p.populate(r, first, end)
}

// carve takes the best fit, backed or not. No page under a taken block is moved.
func (p *paged) carve(a *Arena, size int) (Piece, error) {
	class := a.classOf(size)
	a.Mu.Lock()
	defer a.Mu.Unlock()
	var b *tlsf.Block
	if h := a.heaps[class]; h != nil {
		b = h.Find(size)
	}
	if b == nil {
		a.Mu.Unlock()
		r, err := p.reserveRange(p.rangeSize(a, class, size), size)
		a.Mu.Lock()
		if err != nil {
			return Piece{}, err
		}
		a.addRegion(class, r, 0)
		b = r.first
	}
	a.heaps[class].Take(b, size)
	return Piece{a, b, class}, nil
}

func (p *paged) rangeSize(a *Arena, class Class, need int) int {
	size := 0
	if h := a.heaps[class]; h != nil {
		for _, r := range h.regions {
			size += r.size
		}
	}
	size = min(max(size, modestRange), roomyMax)
	if class == large && p.cfg.Addresses.Load() < roomyShare {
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

// gather brings the spare pages up to count: new ones where there is room, else idle ones, home's last.
func (p *paged) gather(count int, home *Arena) error {
	if count > len(p.spare) {
		if err := p.reapSpans(); err != nil {
			return err
		}
	}
	need := count - len(p.spare)
	if need <= 0 {
		return nil
	}
	room, refusal := p.roomFor(need)
	if room < need {
		if err := p.move(need-room, home, refusal); err != nil {
			return err
		}
	}
	created := 0
	var err error
	// A wide page that moves is not spare but room, in which the next round makes ordinary ones.
	for err == nil && len(p.spare) < count {
		had := len(p.spare)
		err = p.create(count - had)
		created += len(p.spare) - had
		if short, ok := errors.AsType[*Shortage](err); ok {
			err = p.move(count-len(p.spare), home, short.Refusal)
		}
	}
	if err != nil {
		p.releaseSpare(created)
		return err
	}
	p.cfg.Account.Confirm()
	return nil
}

// roomFor is how many of count new pages the limits and the device allow. Asking the device first keeps a hopeless
// request from filling it.
func (p *paged) roomFor(count int) (room int, refusal error) {
	const worthAsking = 16
	room = min(count, max(p.cfg.Account.Room(), 0)/p.cfg.PageSize)
	if room < worthAsking {
		return room, nil
	}
	if free, err := p.cfg.Device.Available(); err == nil && free/p.cfg.PageSize < room {
		return free / p.cfg.PageSize, driver.ErrOutOfMemory
	}
	return room, nil
}

// create adds up to count new spare pages.
func (p *paged) create(count int) error {
	for made := range count {
		lack := (count - made) * p.cfg.PageSize
		if !p.cfg.Account.Charge(p.cfg.PageSize) {
			return &Shortage{Lack: lack}
		}
		page, err := p.vm.CreatePage(p.cfg.PageSize)
		if err != nil {
			p.cfg.Account.Refund(p.cfg.PageSize)
			if errors.Is(err, driver.ErrOutOfMemory) {
				return &Shortage{Lack: lack, Refusal: err}
			}
			return err
		}
		p.spare = append(p.spare, page)
	}
	return nil
}

func (p *paged) releasePage(page driver.Page) {
	p.cfg.Releases.Do(func() error { return p.vm.ReleasePage(page) })
}

func (p *paged) releaseSpare(count int) {
	kept := len(p.spare) - count
	for _, page := range p.spare[kept:] {
		p.releasePage(page)
	}
	p.spare = p.spare[:kept]
	p.cfg.Account.Refund(count * p.cfg.PageSize)
}

func (p *paged) reserve(size int) error {
	p.mu.Lock()
	defer p.unlock()
	return p.gather(p.pagesFor(size), nil)
}

func (p *paged) trim(size int) (Forecast, error) {
	p.mu.Lock()
	defer p.unlock()
	if p.frozen {
		return Forecast{}, nil
	}
	if err := p.reapSpans(); err != nil {
		return Forecast{}, err
	}
	count := p.pagesFor(max(size, 0))
	victims, forecast := p.findIdle(count-len(p.spare), nil)
	had := len(p.spare)
	unmapped, err := p.unmap(victims)
	releasedWide := unmapped - (len(p.spare) - had)
	p.releaseSpare(min(max(count-releasedWide, 0), len(p.spare)))
	p.dropEmptyRanges()
	return forecast, err
}

func (p *paged) dropEmptyRanges() {
	for _, a := range *p.arenas.Load() {
		for h, r := range a.regions() {
			if r.countAbsent(0, len(r.slots)) < len(r.slots) {
				continue
			}
			a.Mu.Lock()
			idle := r.idle()
			if idle {
				h.removeRegion(r)
			}
			a.Mu.Unlock()
			if idle {
				p.unreserveRange(r)
			}
		}
	}
}

func (p *paged) close() {
	p.mu.Lock()
	defer p.unlock()
	for r := range p.allRegions() {
		p.destroyRegion(r)
	}
	p.spansMu.Lock()
	p.spans = nil
	p.spansMu.Unlock()
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		a.heaps, a.pending, a.pendingBytes = [2]*heap{}, nil, 0
		a.Mu.Unlock()
	}
	p.releaseSpare(len(p.spare))
}

// destroyRegion makes a region's pages spare and gives up its addresses. Nothing is using them.
func (p *paged) destroyRegion(r *region) {
	var stuck [][2]int
	for first, end := range r.runs(0, len(r.slots), (*slot).mapped) {
		if p.vm.Unmap(p.span(r, first, end)) != nil {
			stuck = append(stuck, [2]int{first, end})
		}
		p.vacate(r, first, end)
	}
	// Addresses may be given up only once nothing is mapped at them.
	p.cfg.Releases.Do(func() error {
		for ; len(stuck) > 0; stuck = stuck[1:] {
			if err := p.vm.Unmap(p.span(r, stuck[0][0], stuck[0][1])); err != nil {
				return err
			}
		}
		return p.vm.Unreserve(r.addr, r.size)
	})
	p.cfg.Addresses.Add(-int64(r.size))
}
