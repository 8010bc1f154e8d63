package gpumem_test

import (
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestWrapFindsTheKindAndSharesTheBytes(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		b := r.own(a.Alloc(r.s, 4096))
		before := r.dev.Stats()
		wrapped := r.own(r.dev.Wrap(r.ptr(b)+96, 4000))
		r.equal("wrapped", []any{wrapped.Kind(), need(r.dev.KindOf(r.ptr(b)))(r), wrapped.Cap()}, []any{b.Kind(), b.Kind(), 4000})
		r.equal("statistics", r.dev.Stats().Kinds, before.Kinds)
		want := r.scribble(wrapped)

		r.refused(errorOf(wrapped.Resize(r.s, 8000)), gpumem.ErrOutOfMemory, "wrapped memory cannot grow")
		r.holds(need(wrapped.Resize(r.s, 2000))(r), want[:2000])
		r.ok(wrapped.Free())
		r.holds(need(b.Slice(96, 4000))(r), want)
	})
}

func TestWrapReleasesOnceAfterTheLastOwnerAndItsWork(t *testing.T) {
	r := newRig(t)
	for _, kind := range everyKind {
		var released atomic.Int32
		lender := r.alloc(kind, 256)
		b := r.own(r.dev.Wrap(r.ptr(lender), 256, gpumem.WithRelease(func() {
			_ = lender.Free() // The check of ErrFreed below covers it.
			released.Add(1)
		})))
		other := r.own(b.Retain())
		r.ok(b.Fill(r.s, 1), b.Free())
		r.sync()
		resume := r.stall(r.s)
		r.ok(other.Fill(r.s, 2), other.Free())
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
	r := newRig(t)
	var released atomic.Int32
	count := gpumem.WithRelease(func() { released.Add(1) })
	r.refused(errorOf(r.dev.Wrap(0, 8, count)), "the address is nil")
	r.own(r.dev.Wrap(0, 0, count))
	r.equal("releases", released.Load(), 0)
	r.refused(r.dev.Close(), gpumem.ErrLeak, "wrapped memory")
	r.equal("releases after Close", released.Load(), 1)
}

func TestWrapTakesAStatedKind(t *testing.T) {
	r := newRig(t)
	pinned := r.alloc(gpumem.Pinned, 64)
	b := r.own(r.dev.Wrap(r.ptr(pinned), 64, gpumem.WithKind(gpumem.Host)))
	r.equal("kind", b.Kind(), gpumem.Host)
	r.holds(b, r.scribble(pinned))
}

func TestReadOnlyBufferRefusesEveryWrite(t *testing.T) {
	r := newRig(t)
	b, spare := r.alloc(gpumem.GPU, 64), r.alloc(gpumem.GPU, 64)
	want := r.scribble(b)
	wrapped := r.own(r.dev.Wrap(r.ptr(b), 64, gpumem.WithReadOnly()))
	for _, handle := range []gpumem.Buffer{wrapped, need(wrapped.Slice(0, 64))(r), r.own(wrapped.Retain()), need(wrapped.Resize(r.s, 64))(r)} {
		r.equal("ReadOnly", handle.ReadOnly(), true)
		r.refused(handle.Fill(r.s, 0), gpumem.ErrReadOnly)
		r.refused(handle.CopyFrom(r.s, spare), gpumem.ErrReadOnly, "destination")
		r.refused(errorOf(handle.WriterAt(r.ctx(), r.s).WriteAt([]byte{1}, 0)), gpumem.ErrReadOnly)
	}
	r.ok(spare.CopyFrom(r.s, wrapped))
	r.holds(spare, want)
}
