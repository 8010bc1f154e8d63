package model

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestLargeBlocksTakeFewDriverCallsAndNoMoreMemory(t *testing.T) {
	const pages = 65
	calls := map[int]int{}
	for _, limit := range []int{0, 2 * pages * page} {
		r := newPooled(t, paged.limited(limit))
		s := r.NewStream()
		before := r.drv.Calls()
		b := r.alloc(s, pages*page-100)
		calls[limit] = r.drv.Calls() - before
		if got := r.pool.Stats().Reserved; got != pages*page {
			t.Errorf("with the limit %d, %d bytes are reserved, want %d", limit, got, pages*page)
		}
		r.Free(b)
		r.trimAll()
	}
	if unlimited, limited := calls[0], calls[2*pages*page]; unlimited*3 > limited {
		t.Errorf("%d calls with no limit and %d with one; want under a third", unlimited, limited)
	}
}

func TestWidePagesStayUnderLiveBlocksAndMoveWhenIdle(t *testing.T) {
	r := newPooled(t, paged)
	s, other := r.NewStream(), r.NewStream()
	r.Free(r.filled(s, 24*page, 1))
	// Each later block starts and ends inside one of the first block's wide pages.
	var kept, gaps []gpumem.Buffer
	for i := range 2 {
		gaps = append(gaps, r.filled(s, 9*page+256, 9))
		kept = append(kept, r.filled(s, page, byte(2+i)))
	}
	r.Free(gaps...)
	r.OK(r.pool.SetLimit(24 * page))

	moved := r.filled(other, 12*page, 7)
	if stats := r.pool.Stats(); stats.PageMoves < 8 || stats.PeakReserved > 24*page {
		t.Errorf("%d moves and a peak of %d; want at least 8, within the limit", stats.PageMoves, stats.PeakReserved)
	}
	_, err := r.pool.Trim(r.Ctx, 0)
	r.OK(err)
	r.checkSegments()
	r.OK(r.pool.SetLimit(0))
	for range 2 {
		r.OK(r.pool.Sleep(r.Ctx))
		if got := r.pool.Stats().Reserved; got != 0 {
			t.Errorf("%d bytes are reserved during the sleep", got)
		}
		r.OK(r.pool.Wake(r.Ctx))
	}
	for i, b := range kept {
		r.expect(s, b, byte(2+i))
	}
	r.expect(other, moved, 7)
	r.Free(append(kept, moved)...)
	r.trimAll()
}

// A sleep gives pages back a run at a time, while the later runs are still being copied.
func TestSleepKeepsAWidePageThatTwoRunsShare(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	// The first block puts the wide pages of the second out of step with the runs.
	blocks := []gpumem.Buffer{r.filled(s, 2*page, 1), r.filled(s, 17*page, 2)}
	for range 2 {
		r.OK(r.pool.Sleep(r.Ctx))
		r.OK(r.pool.Wake(r.Ctx))
		if got := r.pool.Stats().Reserved; got != 19*page {
			t.Errorf("%d bytes are reserved after the wake, want %d", got, 19*page)
		}
		for i, b := range blocks {
			r.expect(s, b, byte(1+i))
		}
	}
	r.Free(blocks...)
	r.trimAll()
}

func TestEveryCallOnAWidePageMayFail(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	testdev.SweepWith(t, "host", testdev.Options{}, nil, func(dev *gpumem.Device) error {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		return lifeOfAWidePage(ctx, dev)
	})
}

func lifeOfAWidePage(ctx context.Context, dev *gpumem.Device) error {
	const size, marked = 5 * page, 3 * page
	var (
		p    persistent
		pool *gpumem.Allocator
		s    *gpumem.Stream
		b    gpumem.Buffer
	)
	defer func() { _ = b.Free() }()
	p.do(func() (err error) { pool, err = paged.open(dev); return err })
	p.do(func() (err error) { s, err = dev.NewStream(); return err })
	p.do(func() (err error) { b, err = pool.Alloc(s, size); return err })
	p.do(func() error {
		view, err := b.Slice(marked, 4*kib)
		return errors.Join(err, view.Fill(s, 1))
	})
	p.do(func() error { return pool.Sleep(ctx) })
	p.do(func() error { return pool.Wake(ctx) })
	p.do(func() error { return holdsAt(ctx, s, b, marked, 1) })
	if p.err == nil && pool.Stats().Reserved != size {
		return fmt.Errorf("%v; want %d bytes reserved", pool.Stats(), size)
	}
	p.do(b.Free)
	p.do(pool.Close)
	if p.err != nil {
		return fmt.Errorf("one fault had a lasting effect: %v", p.err) //nolint:errorlint // The sweep must not excuse it.
	}
	return nil
}
