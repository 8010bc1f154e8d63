package pool

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
)

// The driver takes as long to make and map a large page as a small one. So where memory is plentiful, a block gets
// wide pages, each filling several slots. Since they lie under the block they reserve nothing extra, but later one
// small block can keep a whole one from moving, which is why a pool with a limit has none. Under a shared budget it gets
// none while that is nearly used up, but a wake always has them, or mapping would take longer than copying.
const wideSlots = 4

// growWide fills empty slots with new wide pages, as far as the spare pages would not cover them.
func (p *paged) growWide(w window) error {
	need := w.missing() - p.spare.Len()
	if need < wideSlots || p.cfg.Account.Limited() || p.cfg.Account.Prospect() < 2*need*p.cfg.PageSize {
		return nil
	}
	if room, _ := p.roomFor(need); room < need || !p.cfg.Account.Charge(need*p.cfg.PageSize) {
		return nil
	}
	filled, err := p.mapWide(w, wideSlots, need)
	p.cfg.Account.Refund((need - filled) * p.cfg.PageSize)
	p.cfg.Account.Confirm()
	return err
}

// mapWide fills up to most slots, whose memory the caller has charged, with pages of width slots. It leaves a full device
// to the caller too.
func (p *paged) mapWide(w window, width, most int) (filled int, err error) {
	w.extend(w.end)
	for first, end := range w.runs(w.first, w.end, func(s *slot) bool { return !s.mapped() }) {
		for i := first; i+width <= end && filled+width <= most; i += width {
			pg, err := p.createPage(width)
			if errors.Is(err, driver.ErrOutOfMemory) {
				return filled, nil
			}
			if err != nil {
				return filled, err
			}
			filled += width
			if err := p.mapPage(pg, window{w.region, i, i + width}); err != nil {
				_ = p.releasePages([]*page{pg}) // This refunds it, and fails only to unmap.
				return filled, err
			}
		}
	}
	return filled, nil
}

// releaseWideSpares turns wide pages that have left their place into room for ordinary ones.
func (p *paged) releaseWideSpares() error {
	var wide []*page
	for e := p.spare.Front(); e != nil; e = e.Next() {
		if pg := e.Value.(*page); pg.wide() {
			wide = append(wide, pg)
			p.pageMoves.Add(int64(pg.slots))
		}
	}
	return p.releasePages(wide)
}
