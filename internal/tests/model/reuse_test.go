package model

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// stallable leaves out Direct, whose Free may wait for a stalled stream on a GPU.
var stallable = append(slices.Clip(pools), driverPool)

// witness is where a queued copy shows what it read.
func (r *pooled) witness(size int) gpumem.Buffer {
	r.Helper()
	b, err := r.Dev.Allocator(gpumem.Pinned).Alloc(nil, size, gpumem.WithZeros())
	r.OK(err)
	r.Cleanup(func() { r.Free(b) })
	return b
}

// expectReuse takes blocks until it is given addr again, which must come before the pool grows.
func (r *pooled) expectReuse(s *gpumem.Stream, size int, addr uintptr) {
	r.Helper()
	before := r.pool.Stats()
	if before.Strategy != gpumem.Pool {
		r.trimAll()
		return
	}
	for r.pool.Stats().Reserved <= before.Reserved {
		b := r.alloc(s, size)
		defer r.Free(b) //nolint:gocritic // Each must stay taken.
		if got := r.Addr(b); got <= addr && addr < got+uintptr(size) {
			return
		}
	}
	r.Fatalf("the pool grew instead of reusing %#x", addr)
}

func TestFreedSourceOfQueuedCopyIsNotRewritten(t *testing.T) {
	each(t, pools[len(streamPools):], func(r *pooled) {
		s := r.NewStream()
		dst, err := s.Alloc(256*kib, gpumem.WithZeros())
		r.OK(err)
		write := func(value byte) gpumem.Buffer {
			b := r.alloc(s, dst.Len())
			data, err := b.Bytes()
			r.OK(err)
			copy(data, slices.Repeat([]byte{value}, len(data)))
			return b
		}
		src := write(1)
		addr := r.Addr(src)
		r.OK(dst.CopyFrom(s, src))
		r.OK(dst.Fill(s, 0))
		r.Sync(s)

		resume := r.Stall(s)
		r.OK(dst.CopyFrom(s, src))
		r.Free(src)
		next := write(2)
		resume()
		r.expect(s, dst, 1)
		r.Free(next, dst)
		r.expectReuse(s, 256*kib, addr)
	})
}

func TestNewStreamWithOldHandleDoesNotInheritBusyMemory(t *testing.T) {
	each(t, stallable, func(r *pooled) {
		a, seen := r.NewStream(), r.witness(256*kib)
		old := r.filled(a, seen.Len(), 1)
		addr, handle := r.Addr(old), a.Handle()
		resume := r.Stall(a)
		r.OK(seen.CopyFrom(a, old))
		r.Free(old)
		r.OK(a.Close())

		b := r.NewStream()
		if r.OnHost() && b.Handle() != handle {
			r.Fatal("the host device did not reuse the handle")
		}
		next := r.filled(b, seen.Len(), 2)
		if r.pool.Stats().Strategy == gpumem.Pool {
			r.Sync(b) // The driver's pool may instead make b wait for a.
		}
		resume()
		r.OK((*core.Stream)(a).Timeline().Now().Await(r.Ctx))
		r.expect(b, seen, 1)
		r.Free(next)
		r.Sync(b)
		r.expectReuse(r.NewStream(), seen.Len(), addr)
	})
}

func TestUseOfAViewKeepsItsParent(t *testing.T) {
	each(t, stallable, func(r *pooled) {
		a, b, seen := r.NewStream(), r.NewStream(), r.witness(256*kib-5)
		parent := r.filled(a, 256*kib, 1)
		addr := r.Addr(parent)
		r.Sync(a)
		resume := r.Stall(b)
		r.OK(seen.CopyFrom(b, r.View(parent, 5, seen.Len())))
		r.Free(parent)
		next := r.filled(a, 256*kib, 2)
		r.Sync(a)
		if r.Addr(next) == addr {
			r.Error("the block was reused while another stream had work on it")
		}
		resume()
		r.expect(b, seen, 1)
		r.Free(next)
		r.Sync(a, b)
		r.expectReuse(a, 256*kib, addr)
	})
}

func TestBlockWaitsForEveryStreamThatUsedIt(t *testing.T) {
	each(t, pools, func(r *pooled) {
		home, first, second := r.NewStream(), r.NewStream(), r.NewStream()
		b := r.alloc(home, 256*kib)
		addr := r.Addr(b)
		resumeFirst, resumeSecond := r.Stall(first), r.Stall(second)
		for _, s := range []*gpumem.Stream{first, second} {
			_, err := b.Ptr(s)
			r.OK(err)
		}
		r.Free(b)
		resumeFirst()
		r.Sync(first)
		next := r.alloc(home, 256*kib)
		if r.Addr(next) == addr {
			r.Error("the block was reused with one of its streams still busy")
		}
		resumeSecond()
		r.Sync(second)
		r.Free(next)
		r.expectReuse(home, 256*kib, addr)
	})
}

func TestBlockReusedOnItsStreamButFirstUsedOnAnother(t *testing.T) {
	each(t, append(slices.Clip(streamPools), driverPool), func(r *pooled) {
		a, b, seen := r.NewStream(), r.NewStream(), r.witness(256*kib)
		old := r.filled(a, seen.Len(), 1)
		addr := r.Addr(old)
		r.Sync(a)
		resume := r.Stall(a)
		r.OK(seen.CopyFrom(a, old))
		r.Free(old)
		// Passing through an owner that never uses the block must not lose its history.
		r.Free(r.alloc(a, seen.Len()))
		next := r.alloc(a, seen.Len())
		if r.Addr(next) != addr && r.pool.Stats().Strategy == gpumem.Pool {
			r.Error("a stream did not get its own block back at once")
		}
		r.OK(next.Fill(b, 2))
		r.expectBlocked(b.Sync)
		resume()
		r.expect(b, next, 2)
		r.expect(a, seen, 1)
		r.Free(next)
	})
}

// expectBlocked takes a wait that a stalled stream should hold up.
func (r *pooled) expectBlocked(wait func(context.Context) error) {
	r.Helper()
	r.Is(wait(r.Within(10*time.Millisecond).Ctx), context.DeadlineExceeded)
}

func TestMoveFollowsEveryStream(t *testing.T) {
	each(t, stallable, func(r *pooled) {
		a, b := r.NewStream(), r.NewStream()
		buf := r.filled(a, 64*kib, 1)
		addr := r.Addr(buf)
		r.Sync(a)
		resume := r.Stall(b)
		r.OK(buf.Fill(b, 2))
		grown, err := buf.Resize(a, 128*kib)
		r.OK(err)
		next := r.filled(a, 64*kib, 3)
		resume()
		r.expect(a, r.View(grown, 0, 64*kib), 2)
		r.expect(a, next, 3)
		r.Free(buf, next)
		r.Sync(a, b)
		r.expectReuse(a, 64*kib, addr)
	})
}

// The stall stands for a collective that waits for the very goroutine that frees.
func TestFreeAndCollectionNeitherWaitNorReleaseEarly(t *testing.T) {
	each(t, variants, func(r *pooled) {
		s, seen := r.NewStream(), r.witness(64*kib)
		buffers := []gpumem.Buffer{r.filled(s, seen.Len(), 1), r.filled(s, seen.Len(), 2)}
		r.Sync(s)
		resume := r.Stall(s)
		for _, b := range buffers {
			r.OK(seen.CopyFrom(s, b))
			r.Free(b)
		}
		runtime.GC()
		runtime.GC()
		if reserved := r.pool.Stats().Reserved; reserved < 2*seen.Len() {
			r.Errorf("only %d bytes are left under queued work", reserved)
		}
		resume()
		r.expect(s, seen, 2)
		r.trimAll()
	})
}

func TestTrimWaitsForQueuedWork(t *testing.T) {
	each(t, variants, func(r *pooled) { r.trimUnderQueuedWork(func(trim func() error) error { return trim() }) })
}

func (r *pooled) trimUnderQueuedWork(around func(trim func() error) error) {
	s, seen := r.NewStream(), r.witness(64*kib)
	b := r.filled(s, seen.Len(), 1)
	r.Sync(s)
	resume := r.Stall(s)
	r.OK(seen.CopyFrom(s, b))
	r.Free(b)
	r.expectBlocked(func(ctx context.Context) error {
		return around(func() error { _, err := r.pool.Trim(ctx, 0); return err })
	})
	if r.pool.Stats().Reserved == 0 {
		r.Error("Trim released memory under queued work")
	}
	time.AfterFunc(time.Millisecond, resume)
	r.trimAll()
	r.expect(s, seen, 1)
}

// The wrapper counts a fence on a capturing stream as a violation, which fails the test at its end.
func TestHousekeepingLeavesCapturingStreamAlone(t *testing.T) {
	v := paged.limited(2 * page)
	v.MaxWait = 10 * time.Millisecond
	r := newPooled(t, v)
	capturing, other := r.NewStream(), r.NewStream()
	own, foreign := r.filled(capturing, page, 1), r.alloc(other, page)
	r.OK(foreign.Fill(capturing, 2))
	r.drv.SetCapturing(driver.Stream(capturing.Handle()), true)
	r.Free(own, foreign)
	if oom := r.outOfMemory(other, page); oom.Pending == 0 {
		t.Errorf("nothing is reported as pending: %v", oom)
	}
	r.expectBlocked(func(ctx context.Context) error { _, err := r.pool.Trim(ctx, 0); return err })
	r.checkSegments()
	r.Free(r.alloc(capturing, page))
	if capturing.Close() == nil {
		t.Fatal("a capturing stream was closed")
	}
	runtime.GC()
	r.drv.SetCapturing(driver.Stream(capturing.Handle()), false)
	r.Sync(capturing)
	r.Free(r.filled(other, 2*page, 3))
	r.trimAll()
}
