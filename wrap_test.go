package gpumem_test

import (
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestWrapFindsTheKindAndSharesTheBytes(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 4096))
		before := r.Dev.Stats()
		wrapped := r.Own(r.Dev.Wrap(r.Ptr(b)+96, 4000))
		r.equal("wrapped", []any{wrapped.Kind(), need(r.Dev.KindOf(r.Ptr(b)))(r), wrapped.Cap()}, []any{b.Kind(), b.Kind(), 4000})
		r.equal("statistics", r.Dev.Stats().Kinds, before.Kinds)
		want := r.scribble(wrapped)

		r.refused(errorOf(wrapped.Resize(r.S, 8000)), gpumem.ErrOutOfMemory, "wrapped memory cannot grow")
		r.Holds(need(wrapped.Resize(r.S, 2000))(r), want[:2000])
		r.OK(wrapped.Free())
		r.Holds(need(b.Slice(96, 4000))(r), want)
	})
}

func TestWrapReleasesOnceAfterTheLastOwnerAndItsWork(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		var released atomic.Int32
		lender := r.Alloc(kind, 256)
		b := r.Own(r.Dev.Wrap(r.Ptr(lender), 256, gpumem.WithRelease(func() {
			_ = lender.Free() // The check of ErrFreed below covers it.
			released.Add(1)
		})))
		other := r.Own(b.Retain())
		r.OK(b.Fill(r.S, 1), b.Free())
		r.Sync(r.S)
		resume := r.Stall(r.S)
		r.OK(other.Fill(r.S, 2), other.Free())
		r.settle()
		r.equal("releases while work is queued", released.Load(), 0)
		resume()
		testkit.Eventually(r, "the memory is released", func() bool { return released.Load() > 0 })
		r.refused(other.Free(), gpumem.ErrFreed)
		r.refused(lender.Free(), gpumem.ErrFreed)
		r.equal("releases", released.Load(), 1)
	}
}

func TestWrapReleasesAtCloseButNotWhenItFails(t *testing.T) {
	r := newPair(t)
	var released atomic.Int32
	count := gpumem.WithRelease(func() { released.Add(1) })
	r.refused(errorOf(r.Dev.Wrap(0, 8, count)), "the address is nil")
	r.Own(r.Dev.Wrap(0, 0, count))
	r.equal("releases", released.Load(), 0)
	r.refused(r.Dev.Close(), gpumem.ErrLeak, "wrapped memory")
	r.equal("releases after Close", released.Load(), 1)
}

func TestWrapTakesAStatedKind(t *testing.T) {
	r := newPair(t)
	pinned := r.Alloc(gpumem.Pinned, 64)
	b := r.Own(r.Dev.Wrap(r.Ptr(pinned), 64, gpumem.WithKind(gpumem.Host)))
	r.equal("kind", b.Kind(), gpumem.Host)
	r.Holds(b, r.scribble(pinned))
}

func TestReadOnlyBufferRefusesEveryWrite(t *testing.T) {
	r := newPair(t)
	b, spare := r.Alloc(gpumem.GPU, 64), r.Alloc(gpumem.GPU, 64)
	want := r.scribble(b)
	wrapped := r.Own(r.Dev.Wrap(r.Ptr(b), 64, gpumem.WithReadOnly()))
	for _, handle := range []gpumem.Buffer{wrapped, need(wrapped.Slice(0, 64))(r), r.Own(wrapped.Retain()), need(wrapped.Resize(r.S, 64))(r)} {
		r.equal("ReadOnly", handle.ReadOnly(), true)
		r.refused(handle.Fill(r.S, 0), gpumem.ErrReadOnly)
		r.refused(handle.CopyFrom(r.S, spare), gpumem.ErrReadOnly, "destination")
		r.refused(errorOf(handle.WriterAt(r.Ctx, r.S).WriteAt([]byte{1}, 0)), gpumem.ErrReadOnly)
	}
	r.OK(spare.CopyFrom(r.S, wrapped))
	r.Holds(spare, want)
}
