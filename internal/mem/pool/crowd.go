package pool

import (
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// A pool is crowded while its streams run side by side, so that one's unfinished work is in another's way. Their hazards
// then cut the free ranges up, and a pool that only grew would strand ever more pages in between. So a crowded pool
// fences large frees at once, which lets their hazards end before the stream is idle, and now and then moves idle pages
// although it could grow. Its clock is the count of requests for large blocks.
const (
	crowdedFor = 1024
	// fencedSize is where a fence costs little beside a kernel that goes through the block once.
	fencedSize = 8 * bytesize.MiB
	// strandedShare is the part of the pool that must be idle for pages to move.
	strandedShare = 12
	// A move takes a thousand times as long as a warm request. A pool that would move more often than this is too small
	// for its load, and grows.
	moveEvery, moveBurst = 1024, 8
)

// These need the shared arena's lock.

func (a *Arena) noteCrowded() { a.crowdedUntil = a.takes + crowdedFor }

func (a *Arena) crowded() bool { return a.takes < a.crowdedUntil }

// WantsFence reports whether to fence the mark of a block of size bytes after Put. The caller holds Mu.
func (a *Arena) WantsFence(size int) bool { return size >= fencedSize && a.crowded() }

// moveStranded fills a window with idle pages if the pool is crowded and can afford that, and reports whether it is
// crowded. Pages that are still mapped there cost nothing, and always come.
func (p *paged) moveStranded(w window, stream *timeline.Timeline) (crowded bool, err error) {
	p.shared.Mu.Lock()
	if !p.shared.crowded() || p.lack(w, stream) == 0 {
		p.shared.Mu.Unlock()
		return false, nil
	}
	idle, slots := p.findIdle(stream, []Class{large}), 0
	for _, pg := range idle {
		slots += pg.slots
	}
	p.fetch(w, stream, nil, 0)
	now := p.shared.takes
	// A model asks for the same sizes again and again. Pages that moved kept moving back, and it reserved a third more.
	repeats := stream != nil && stream.IsEngines()
	if !repeats && p.lack(w, stream) > 0 && slots*p.cfg.PageSize > p.cfg.Account.Used()/strandedShare && p.movesPaidAt <= now+moveBurst*moveEvery {
		p.movesPaidAt = max(p.movesPaidAt, now) + moveEvery
		p.fetch(w, stream, idle, 0)
	}
	p.shared.Mu.Unlock()
	return true, p.releaseWideSpares()
}
