package pool

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// gather sees to it that there is a spare page for each slot of a window where none serves: a new one where there is
// room, and otherwise an idle one. It fails if a stale slot there cannot take another page yet.
func (p *paged) gather(w window, stream *timeline.Timeline) error {
	if p.lack(w, stream) > 0 {
		if err := p.reapSpans(spanInquiries); err != nil {
			return err
		}
	}
	need := p.lack(w, stream)
	room, refusal := p.roomFor(need)
	if room < need {
		if err := p.move(w, stream, room, refusal); err != nil {
			return err
		}
	}
	for i := w.first; i < min(w.end, len(w.slots)); i++ {
		if s := &w.slots[i]; s.stale && !s.lastUse.Known() {
			return waitFor(s.lastUse)
		}
	}
	var created []*page
	var err error
	// A wide page that moves is not spare but room, in which the next round makes ordinary ones.
	for need = p.lack(w, stream); err == nil && need > 0; need = p.lack(w, stream) {
		created, err = p.create(created, need)
		if short, ok := errors.AsType[*Shortage](err); ok {
			err = p.move(w, stream, 0, short.Refusal)
		}
	}
	if err != nil {
		_ = p.releasePages(created) // It fails only to unmap, and these are mapped nowhere.
		return err
	}
	p.cfg.Account.Confirm()
	return nil
}

// lack is how many more spare pages the window needs.
func (p *paged) lack(w window, stream *timeline.Timeline) int {
	lack := w.missing()
	for e := p.spare.Front(); e != nil && lack > 0; e = e.Next() {
		if e.Value.(*page).fits(stream) {
			lack--
		}
	}
	return lack
}

// roomFor is how many of count new pages the limits and the device allow. Asking the device first keeps a hopeless
// request from filling it.
func (p *paged) roomFor(count int) (room int, refusal error) {
	const worthAsking = 16
	room = min(count, max(p.cfg.Account.RoomFor(count*p.cfg.PageSize), 0)/p.cfg.PageSize)
	if room < worthAsking {
		return room, nil
	}
	if free, err := p.cfg.Device.Available(); err == nil && free/p.cfg.PageSize < room {
		return free / p.cfg.PageSize, driver.ErrOutOfMemory
	}
	return room, nil
}

// create makes up to count new spare pages, and appends them.
func (p *paged) create(pages []*page, count int) ([]*page, error) {
	for made := range count {
		lack := (count - made) * p.cfg.PageSize
		if !p.cfg.Account.Charge(p.cfg.PageSize) {
			return pages, &Shortage{Lack: lack}
		}
		pg, err := p.createPage(1)
		if err != nil {
			p.cfg.Account.Refund(p.cfg.PageSize)
			if errors.Is(err, driver.ErrOutOfMemory) {
				err = &Shortage{Lack: lack, Refusal: err}
			}
			return pages, err
		}
		pages = append(pages, pg)
	}
	return pages, nil
}

// createPage makes a spare page, whose memory the caller has charged.
func (p *paged) createPage(slots int) (pg *page, err error) {
	pg = &page{slots: slots}
	if pg.handle, err = p.vm.CreatePage(pg.slots * p.cfg.PageSize); err != nil {
		return nil, err
	}
	pg.spare = p.spare.PushBack(pg)
	return pg, nil
}
