package pool

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
)

// The driver takes as long to make and map a large page as a small one. So where memory is plentiful, a block gets
// wide pages, each filling several slots. Since they lie under the block they reserve nothing extra, but later one
// small block can keep a whole one from moving, which is why a pool with a limit has none.
const wideSlots = 4

// pageAt is the slots of the page that slot i is part of, or i alone.
func (r *region) pageAt(i int) (first, end int) {
	if i >= len(r.slots) || !r.slots[i].wide {
		return i, i + 1
	}
	first = i - int(r.slots[i].part)
	return first, first + wideSlots
}

// growWide fills absent slots with new wide pages, as far as the spare pages would not cover them.
func (p *paged) growWide(r *region, first, end int) error {
	need := r.countAbsent(first, end) - len(p.spare)
	if need < wideSlots || p.cfg.Account.Limited() {
		return nil
	}
	if room, _ := p.roomFor(need); room < need || !p.cfg.Account.Charge(need*p.cfg.PageSize) {
		return nil
	}
	filled, err := p.mapWide(r, first, end, need)
	p.cfg.Account.Refund((need - filled) * p.cfg.PageSize)
	p.cfg.Account.Confirm()
	return err
}

// mapWide fills up to most slots, whose memory the caller has charged. It leaves a full device to the caller too.
func (p *paged) mapWide(r *region, first, end, most int) (filled int, err error) {
	r.extend(end)
	for start, stop := range r.runs(first, end, func(s *slot) bool { return !s.mapped() }) {
		for i := start; i+wideSlots <= stop && filled+wideSlots <= most; i += wideSlots {
			addr, size := p.span(r, i, i+wideSlots)
			page, err := p.vm.CreatePage(size)
			if errors.Is(err, driver.ErrOutOfMemory) {
				return filled, nil
			}
			if err != nil {
				return filled, err
			}
			if err := p.vm.Map(addr, size, page); err != nil {
				p.releasePage(page)
				return filled, err
			}
			for part := range uint8(wideSlots) {
				r.slots[i+int(part)] = slot{page: page, state: noAccess, wide: true, part: part}
			}
			filled += wideSlots
		}
	}
	return filled, nil
}
