package pooltest

import (
	"testing"

	"github.com/gpumem/gpumem"
)

func TestLargeBlocksTakeFewDriverCallsAndNoMoreMemory(t *testing.T) {
	const pages = 65
	calls := map[int]int{}
	for _, limit := range []int{0, 2 * pages * page} {
		r := newRig(t, paged.limited(limit))
		s := r.stream()
		before := r.drv.Calls()
		b := r.alloc(s, pages*page-100)
		calls[limit] = r.drv.Calls() - before
		if got := r.pool.Stats().Reserved; got != pages*page {
			t.Errorf("with the limit %d, %d bytes are reserved, want %d", limit, got, pages*page)
		}
		r.free(b)
		r.trimAll()
	}
	if unlimited, limited := calls[0], calls[2*pages*page]; unlimited*3 > limited {
		t.Errorf("%d calls with no limit and %d with one; want under a third", unlimited, limited)
	}
}

func TestWidePagesStayUnderLiveBlocksAndMoveWhenIdle(t *testing.T) {
	r := newRig(t, paged)
	s, other := r.stream(), r.stream()
	r.free(r.filled(s, 24*page, 1))
	// Each later block starts and ends inside one of the first block's wide pages.
	var kept, gaps []gpumem.Buffer
	for i := range 2 {
		gaps = append(gaps, r.filled(s, 9*page+256, 9))
		kept = append(kept, r.filled(s, page, byte(2+i)))
	}
	r.free(gaps...)
	r.ok(r.pool.SetLimit(24 * page))

	moved := r.filled(other, 8*page, 7)
	if stats := r.pool.Stats(); stats.PageMoves < 8 || stats.PeakReserved > 24*page {
		t.Errorf("%d moves and a peak of %d; want at least 8, within the limit", stats.PageMoves, stats.PeakReserved)
	}
	_, err := r.pool.Trim(r.ctx, 0)
	r.ok(err)
	r.checkSegments()
	r.ok(r.pool.SetLimit(0))
	for range 2 {
		r.ok(r.pool.Sleep(r.ctx))
		if got := r.pool.Stats().Reserved; got != 0 {
			t.Errorf("%d bytes are reserved during the sleep", got)
		}
		r.ok(r.pool.Wake(r.ctx))
	}
	for i, b := range kept {
		r.expect(s, b, byte(2+i))
	}
	r.expect(other, moved, 7)
	r.free(append(kept, moved)...)
	r.trimAll()
}
