package model

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func (r *pooled) growable(s *gpumem.Stream, size int, value byte) gpumem.Buffer {
	r.Helper()
	b, err := r.pool.Alloc(s, size, gpumem.WithMaxSize(64*page))
	r.OK(err)
	r.OK(b.Fill(s, value))
	return b
}

func (r *pooled) resized(s *gpumem.Stream, b gpumem.Buffer, size int) gpumem.Buffer {
	r.Helper()
	b, err := b.Resize(s, size)
	r.OK(err)
	return b
}

func (r *pooled) trimsTo(want int) {
	r.Helper()
	_, err := r.pool.Trim(r.Ctx, 0)
	r.OK(err)
	r.reserves(want)
}

func TestGrowthKeepsAddressAndContents(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b := r.growable(s, kib, 1)
	addr, early := r.Addr(b), r.View(b, 0, kib)
	r.drv.FailWhen(func(method string) error {
		if method == "Copy" {
			return errors.New("growth made a copy")
		}
		return nil
	})
	for _, size := range []int{page, page + 1, 3 * page} {
		b = r.resized(s, b, size)
		r.reserves(bytesize.RoundUp(size, page))
		if r.Addr(b) != addr || r.pool.Stats().InUse != size || b.Cap() != 64*page {
			t.Fatalf("at %d bytes it is %v, in %v", size, b, r.pool.Stats())
		}
	}
	r.drv.FailWhen(nil)
	tail := r.View(b, kib, 3*page-kib)
	r.OK(tail.Fill(s, 2))
	r.expect(s, tail, 2)
	if _, err := b.Resize(s, 64*page+1); err == nil || !strings.Contains(err.Error(), "maximum size") {
		t.Errorf("past the maximum: %v", err)
	}
	b = r.resized(s, b, kib)
	if tail.Fill(s, 3) == nil {
		t.Error("a view past the new end still works")
	}
	r.trimsTo(page)
	r.expect(s, early, 1)
	b = r.resized(s, b, 0)
	r.trimsTo(0)
	if b = r.resized(s, b, 1); r.Addr(b) != addr {
		t.Error("it moved")
	}
	r.Free(b)
	r.trimAll()
}

func TestOnlyPagedPoolsGrowOrSleep(t *testing.T) {
	each(t, variants[1:], func(r *pooled) {
		s := r.NewStream()
		_, err := r.pool.Alloc(s, kib, gpumem.WithMaxSize(mib))
		r.Is(err, errors.ErrUnsupported)
		r.Is(r.pool.Sleep(r.Ctx), errors.ErrUnsupported)
		r.OK(r.pool.Wake(r.Ctx))
		r.Free(r.alloc(s, kib))
	})
}

func TestShrinkingSparesWhatOthersCanReach(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b := r.growable(s, 2*page, 1)
	tail, err := r.View(b, page, page).Retain()
	r.OK(err)
	b = r.resized(s, b, kib)
	r.trimsTo(2 * page)
	r.expect(s, tail, 1)
	r.Free(tail)

	release, err := b.Hold()
	r.OK(err)
	b = r.resized(s, r.resized(s, b, 3*page), kib)
	r.trimsTo(3 * page)
	release()

	heir, err := b.Retain()
	r.OK(err)
	r.Free(b)
	heir = r.resized(s, heir, kib)
	r.trimsTo(page)
	r.expect(s, heir, 1)
	r.Free(heir)
}

func TestPagesLeaveASpanOnlyAfterTheirWork(t *testing.T) {
	for _, how := range []string{"shrink", "free"} {
		t.Run(how, func(t *testing.T) {
			v := paged.limited(3 * page)
			v.MaxWait = -1
			r := newPooled(t, v)
			home, reader := r.NewStream(), r.NewStream()
			b, witness := r.growable(home, 3*page, 1), r.with(pinned).alloc(nil, kib)
			r.Sync(home)
			resume := r.Stall(reader)
			r.OK(witness.CopyFrom(reader, r.View(b, 2*page, kib)))
			if how == "free" {
				r.Free(b)
			} else {
				b = r.resized(home, b, page)
				defer r.Free(b)
			}
			if oom := r.outOfMemory(home, 2*page); oom.Pending < 2*page {
				t.Errorf("%+v", *oom)
			}
			waiter := r.queue(home, need(r.pool, 2*page))
			resume()
			got := waiter.succeeds()[0]
			r.OK(got.Fill(home, 2))
			r.expect(reader, witness, 1)
			r.Free(got, witness)
		})
	}
}

func TestGrowthAtTheLimit(t *testing.T) {
	r := newPooled(t, paged.limited(3*page))
	s := r.NewStream()
	b, other := r.growable(s, page, 1), r.filled(r.NewStream(), 2*page, 2)
	same, err := b.Resize(s, 2*page)
	if r.Is(err, gpumem.ErrOutOfMemory); same.Len() != page || r.pool.Stats().InUse != 3*page {
		t.Errorf("a refused Resize left %v in %v", same, r.pool.Stats())
	}
	r.Free(other)
	b = r.resized(s, b, 3*page)
	r.expect(s, r.View(b, 0, page), 1)
	r.Free(b)
}

func TestFreedMaximumsGiveTheirAddressesBack(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	var before int
	for i := range 20 {
		b, err := r.pool.Alloc(s, 0, gpumem.WithMaxSize(bytesize.GiB))
		r.OK(err)
		r.Free(b)
		if i == 0 {
			before = len(r.drv.Outstanding())
		}
	}
	if held := r.drv.Outstanding(); len(held) > before {
		t.Errorf("the driver holds %q", held)
	}
}

func TestGrowingBuffersMayEvictEachOther(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(2*page)
	sides := [2]*pooled{r.with(paged.on(budget)), r.with(paged.on(budget))}
	var bothShort sync.WaitGroup
	bothShort.Add(2)
	var group errgroup.Group
	buffers := [2]gpumem.Buffer{sides[0].growable(s, page, 1), sides[1].growable(s, page, 1)}
	ctx, cancel := context.WithTimeout(r.Ctx, patience)
	defer cancel()
	for i, side := range sides {
		var slept error
		r.OK(side.pool.SetEvictor(func(gpumem.Shortfall) bool {
			bothShort.Done()
			bothShort.Wait()
			slept = sides[1-i].pool.Sleep(ctx, gpumem.WithDiscard())
			return false
		}))
		group.Go(func() error {
			_, _ = buffers[i].Resize(s, 2*page) // The evictor refuses.
			return slept
		})
	}
	r.OK(group.Wait())
	r.Free(buffers[:]...)
}
