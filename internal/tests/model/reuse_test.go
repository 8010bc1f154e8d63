package model

import (
	"context"
	"errors"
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
func (r *rig) witness(size int) gpumem.Buffer {
	r.Helper()
	b, err := r.dev.Allocator(gpumem.Pinned).Alloc(nil, size, gpumem.WithZeros())
	r.ok(err)
	r.Cleanup(func() { r.free(b) })
	return b
}

// expectReuse takes blocks until it is given addr again, which must come before the pool grows.
func (r *rig) expectReuse(s *gpumem.Stream, size int, addr uintptr) {
	r.Helper()
	before := r.pool.Stats()
	if before.Strategy != gpumem.Pool {
		r.trimAll()
		return
	}
	for r.pool.Stats().Reserved <= before.Reserved {
		b := r.alloc(s, size)
		defer r.free(b) //nolint:gocritic // Each must stay taken.
		if got := r.addr(b); got <= addr && addr < got+uintptr(size) {
			return
		}
	}
	r.Fatalf("the pool grew instead of reusing %#x", addr)
}

func TestFreedSourceOfQueuedCopyIsNotRewritten(t *testing.T) {
	each(t, pools[len(streamPools):], func(r *rig) {
		s := r.stream()
		dst, err := s.Alloc(256*kib, gpumem.WithZeros())
		r.ok(err)
		write := func(value byte) gpumem.Buffer {
			b := r.alloc(s, dst.Len())
			data, err := b.Bytes()
			r.ok(err)
			copy(data, slices.Repeat([]byte{value}, len(data)))
			return b
		}
		src := write(1)
		addr := r.addr(src)
		r.ok(dst.CopyFrom(s, src))
		r.ok(dst.Fill(s, 0))
		r.sync(s)

		resume := r.stall(s)
		r.ok(dst.CopyFrom(s, src))
		r.free(src)
		next := write(2)
		resume()
		r.expect(s, dst, 1)
		r.free(next, dst)
		r.expectReuse(s, 256*kib, addr)
	})
}

func TestNewStreamWithOldHandleDoesNotInheritBusyMemory(t *testing.T) {
	each(t, stallable, func(r *rig) {
		a, seen := r.stream(), r.witness(256*kib)
		old := r.filled(a, seen.Len(), 1)
		addr, handle := r.addr(old), a.Handle()
		resume := r.stall(a)
		r.ok(seen.CopyFrom(a, old))
		r.free(old)
		r.ok(a.Close())

		b := r.stream()
		if !r.onGPU() && b.Handle() != handle {
			r.Fatal("the host device did not reuse the handle")
		}
		next := r.filled(b, seen.Len(), 2)
		if r.pool.Stats().Strategy == gpumem.Pool {
			r.sync(b) // The driver's pool may instead make b wait for a.
		}
		resume()
		r.ok((*core.Stream)(a).Timeline().Now().Await(r.ctx))
		r.expect(b, seen, 1)
		r.free(next)
		r.sync(b)
		r.expectReuse(r.stream(), seen.Len(), addr)
	})
}

func TestUseOfAViewKeepsItsParent(t *testing.T) {
	each(t, stallable, func(r *rig) {
		a, b, seen := r.stream(), r.stream(), r.witness(256*kib-5)
		parent := r.filled(a, 256*kib, 1)
		addr := r.addr(parent)
		r.sync(a)
		resume := r.stall(b)
		r.ok(seen.CopyFrom(b, r.view(parent, 5, seen.Len())))
		r.free(parent)
		next := r.filled(a, 256*kib, 2)
		r.sync(a)
		if r.addr(next) == addr {
			r.Error("the block was reused while another stream had work on it")
		}
		resume()
		r.expect(b, seen, 1)
		r.free(next)
		r.sync(a, b)
		r.expectReuse(a, 256*kib, addr)
	})
}

func TestBlockWaitsForEveryStreamThatUsedIt(t *testing.T) {
	each(t, pools, func(r *rig) {
		home, first, second := r.stream(), r.stream(), r.stream()
		b := r.alloc(home, 256*kib)
		addr := r.addr(b)
		resumeFirst, resumeSecond := r.stall(first), r.stall(second)
		for _, s := range []*gpumem.Stream{first, second} {
			_, err := b.Ptr(s)
			r.ok(err)
		}
		r.free(b)
		resumeFirst()
		r.sync(first)
		next := r.alloc(home, 256*kib)
		if r.addr(next) == addr {
			r.Error("the block was reused with one of its streams still busy")
		}
		resumeSecond()
		r.sync(second)
		r.free(next)
		r.expectReuse(home, 256*kib, addr)
	})
}

func TestBlockReusedOnItsStreamButFirstUsedOnAnother(t *testing.T) {
	each(t, append(slices.Clip(streamPools), driverPool), func(r *rig) {
		a, b, seen := r.stream(), r.stream(), r.witness(256*kib)
		old := r.filled(a, seen.Len(), 1)
		addr := r.addr(old)
		r.sync(a)
		resume := r.stall(a)
		r.ok(seen.CopyFrom(a, old))
		r.free(old)
		// Passing through an owner that never uses the block must not lose its history.
		r.free(r.alloc(a, seen.Len()))
		next := r.alloc(a, seen.Len())
		if r.addr(next) != addr && r.pool.Stats().Strategy == gpumem.Pool {
			r.Error("a stream did not get its own block back at once")
		}
		r.ok(next.Fill(b, 2))
		r.expectStuck(b.Sync)
		resume()
		r.expect(b, next, 2)
		r.expect(a, seen, 1)
		r.free(next)
	})
}

// expectStuck takes a wait that a stalled stream should hold up.
func (r *rig) expectStuck(wait func(context.Context) error) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.ctx, 10*time.Millisecond)
	defer cancel()
	if err := wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		r.Fatalf("a wait that should have run out of time gave %v", err)
	}
}

func TestMoveFollowsEveryStream(t *testing.T) {
	each(t, stallable, func(r *rig) {
		a, b := r.stream(), r.stream()
		buf := r.filled(a, 64*kib, 1)
		addr := r.addr(buf)
		r.sync(a)
		resume := r.stall(b)
		r.ok(buf.Fill(b, 2))
		grown, err := buf.Resize(a, 128*kib)
		r.ok(err)
		next := r.filled(a, 64*kib, 3)
		resume()
		r.expect(a, r.view(grown, 0, 64*kib), 2)
		r.expect(a, next, 3)
		r.free(buf, next)
		r.sync(a, b)
		r.expectReuse(a, 64*kib, addr)
	})
}

// The stall stands for a collective that waits for the very goroutine that frees.
func TestFreeAndCollectionNeitherWaitNorReleaseEarly(t *testing.T) {
	each(t, variants, func(r *rig) {
		s, seen := r.stream(), r.witness(64*kib)
		buffers := []gpumem.Buffer{r.filled(s, seen.Len(), 1), r.filled(s, seen.Len(), 2)}
		r.sync(s)
		resume := r.stall(s)
		for _, b := range buffers {
			r.ok(seen.CopyFrom(s, b))
			r.free(b)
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
	each(t, variants, func(r *rig) { r.trimUnderQueuedWork(func(trim func() error) error { return trim() }) })
}

func (r *rig) trimUnderQueuedWork(around func(trim func() error) error) {
	s, seen := r.stream(), r.witness(64*kib)
	b := r.filled(s, seen.Len(), 1)
	r.sync(s)
	resume := r.stall(s)
	r.ok(seen.CopyFrom(s, b))
	r.free(b)
	r.expectStuck(func(ctx context.Context) error {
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
	r := newRig(t, v)
	capturing, other := r.stream(), r.stream()
	own, foreign := r.filled(capturing, page, 1), r.alloc(other, page)
	r.ok(foreign.Fill(capturing, 2))
	r.drv.SetCapturing(driver.Stream(capturing.Handle()), true)
	r.free(own, foreign)
	if oom := r.outOfMemory(other, page); oom.Pending == 0 {
		t.Errorf("nothing is reported as pending: %v", oom)
	}
	r.expectStuck(func(ctx context.Context) error { _, err := r.pool.Trim(ctx, 0); return err })
	r.checkSegments()
	r.free(r.alloc(capturing, page))
	if capturing.Close() == nil {
		t.Fatal("a capturing stream was closed")
	}
	runtime.GC()
	r.drv.SetCapturing(driver.Stream(capturing.Handle()), false)
	r.sync(capturing)
	r.free(r.filled(other, 2*page, 3))
	r.trimAll()
}
