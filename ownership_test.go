package gpumem_test

import (
	"bytes"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestViewsLiveAsLongAsTheirOwner(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		b := r.own(a.Alloc(r.s, 4096))
		view := need(b.Slice(512, 3584))(r)
		inner := need(view.Slice(4, 3580))(r)
		r.equal("offsets", []uintptr{r.ptr(view) - r.ptr(b), r.ptr(inner) - r.ptr(b)}, []int{512, 516})
		r.equal("length and capacity", []int{view.Len(), view.Cap()}, []int{3584, 3584})
		r.equal("an empty view's address", r.ptr(need(b.Slice(4096, 0))(r)), 0)
		r.refused(view.Free(), gpumem.ErrNotOwner)
		r.refused(errorOf(view.Resize(r.s, 8)), gpumem.ErrNotOwner)
		r.holds(inner, r.scribble(b)[516:])

		r.ok(b.Free())
		next := r.own(a.Alloc(r.s, 4096)) // takes over the record
		want := r.scribble(next)
		r.refused(b.Free(), gpumem.ErrFreed)
		r.refused(inner.Fill(r.s, 0), gpumem.ErrFreed)
		r.holds(next, want)
	})
}

func TestRetainKeepsMemoryUntilTheLastFree(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		b := r.own(a.Alloc(r.s, 1024))
		want := r.scribble(b)
		whole, part := r.own(b.Retain()), r.own(need(b.Slice(100, 200))(r).Retain())
		r.ok(b.Free())
		r.refused(b.Free(), gpumem.ErrFreed)
		r.holds(whole, want)
		r.ok(whole.Free())
		r.refused(whole.Free(), gpumem.ErrFreed)
		r.holds(part, want[100:300])

		r.refused(errorOf(part.Resize(r.s, 201)), gpumem.ErrNotOwner, "cannot grow past its 200 bytes")
		r.holds(need(part.Resize(r.s, 50))(r), want[100:150])
		r.equal("in use", a.Stats().InUse, 1024)
		r.ok(part.Free())
		r.equal("in use after the last Free", a.Stats().InUse, 0)
	})
}

func TestHoldKeepsMemoryWhereItIs(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		b := r.own(a.Alloc(r.s, 1024))
		want := r.scribble(b)
		release := need(need(b.Slice(8, 8))(r).Hold())(r)
		defer release()
		r.refused(errorOf(b.Resize(r.s, 1025)), gpumem.ErrBusy, "Hold")
		r.refused(a.Close(), gpumem.ErrBusy, "1 hold")
		r.refused(r.dev.Close(), gpumem.ErrBusy, "1 hold")
		r.holds(need(b.Resize(r.s, 512))(r), want[:512])

		r.ok(b.Free())
		r.refused(errorOf(b.Hold()), gpumem.ErrFreed)
		r.equal("in use while held", a.Stats().InUse, 1024)
		release()
		release()
		r.equal("in use once released", a.Stats().InUse, 0)
		r.ok(a.Close())
	})
}

func TestResizeWithinCapacityKeepsTheAddress(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		b := r.own(a.Alloc(r.s, 4096))
		want, at, tail := r.scribble(b), r.ptr(b), need(b.Slice(2000, 100))(r)
		half := need(b.Resize(r.s, 2048))(r)
		r.equal("halved", []any{half.Len(), half.Cap(), r.ptr(half)}, []any{2048, 4096, at})
		r.refused(tail.Fill(r.s, 0), "resized to 2048")
		r.refused(b.Fill(r.s, 0), "use the result of Resize")
		none := need(half.Resize(r.s, 0))(r)
		r.equal("emptied", []any{none.Len(), none.Cap(), r.ptr(none)}, []any{0, 4096, 0})
		r.holds(need(none.Resize(r.s, 4096))(r), want)
		r.ok(b.Free())
		r.equal("a freed buffer's capacity", b.Cap(), 0)
	})
}

func TestResizeMovesAndViewsFollow(t *testing.T) {
	newRig(t).eachAllocator(func(r rig, a *gpumem.Allocator) {
		empty := r.own(a.Alloc(r.s, 0))
		r.equal("an empty buffer", []any{r.ptr(empty), a.Stats().Reserved}, []int{0, 0})
		b := need(empty.Resize(r.s, 1001))(r)
		want, at := r.scribble(b), r.ptr(b)
		view, other := need(b.Slice(100, 50))(r), r.own(b.Retain())

		grown := need(b.Resize(r.s, 1<<20+1))(r)
		if r.ptr(grown) == at {
			r.Error("the buffer did not move")
		}
		r.equal("followers", []uintptr{r.ptr(b), r.ptr(view) - 100, r.ptr(other)}, []uintptr{r.ptr(grown), r.ptr(grown), r.ptr(grown)})
		r.equal("sizes", []int{grown.Len(), grown.Cap(), a.Stats().InUse, other.Len()}, []int{1<<20 + 1, 1<<20 + 1, 1<<20 + 1, 1001})
		r.holds(b, want)
		r.holds(view, want[100:150])

		r.ok(empty.Free(), other.Free()) // the first handle is still the owner
		r.refused(grown.Free(), gpumem.ErrFreed)
		r.equal("in use", a.Stats().InUse, 0)
	})
}

func TestResizeMovesAfterOtherStreamsHaveWritten(t *testing.T) {
	r := newRig(t)
	r.eachAllocator(func(r rig, a *gpumem.Allocator) {
		// A first move has CUDA load its kernels. Freeing Direct memory may wait, so that ends before the stall.
		b := need(r.own(a.Alloc(r.s, 500)).Resize(r.s, 1001))(r)
		r.ok(b.Fill(r.s, 1))
		r.sync()
		r.ok(errorOf(a.Trim(r.ctx(), 0)))

		resume := r.stall(r.aside)
		r.ok(b.Fill(r.aside, 2), errorOf(b.Resize(r.s, 5000)))
		r.settle()
		resume()
		r.holds(b, bytes.Repeat([]byte{2}, 1001))
		r.ok(b.Free(), a.Close())
	})
}

func TestFailedResizeChangesNothing(t *testing.T) {
	r := newRig(t)
	for _, kind := range everyKind {
		a := r.allocator(gpumem.AllocatorConfig{Kind: kind, Limit: 2 << 20})
		x := need(gpumem.AsTensor(r.own(a.Alloc(r.s, 1024)), dtype.Float32, 16, 16))(r)
		want, at := r.scribble(x.Buffer()), r.ptr(x)
		same, err := x.Resize(r.s, 1<<20, 16)
		r.refused(err, gpumem.ErrOutOfMemory, "resize to 64.0 MiB")
		r.equal("after the failure", []any{same.Shape(), r.ptr(same), a.Stats().InUse}, []any{x.Shape(), at, 1024})
		r.holds(same.Buffer(), want)
	}
}

func TestReshapingKeepsOwnership(t *testing.T) {
	r := newRig(t)
	for name, reshape := range map[string]func(gpumem.Tensor) (gpumem.Tensor, error){
		"Reshape":   func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Reshape(2, -1) },
		"Squeeze":   func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Squeeze(-1) },
		"Unsqueeze": func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Unsqueeze(0) },
		"AsTensor":  func(x gpumem.Tensor) (gpumem.Tensor, error) { return gpumem.AsTensor(x.Buffer(), dtype.Int8, 3) },
		"Flatten":   gpumem.Tensor.Flatten,
	} {
		r.run(name, func(r rig) {
			x := r.tensor(gpumem.GPU, dtype.Float32, 3, 4, 1)
			row := need(x.At(1))(r)
			r.refused(need(reshape(row))(r).Free(), gpumem.ErrNotOwner)
			kept := need(row.Retain())(r)
			r.ok(need(reshape(x))(r).Free())
			r.refused(x.Free(), gpumem.ErrFreed)
			r.refused(errorOf(reshape(row)), gpumem.ErrFreed)
			r.ok(need(reshape(kept))(r).Free())
		})
	}
}
