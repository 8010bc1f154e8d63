package gpumem_test

import (
	"bytes"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestViewsLiveAsLongAsTheirOwner(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 4096))
		view := need(b.Slice(512, 3584))(r)
		inner := need(view.Slice(4, 3580))(r)
		r.equal("offsets", []uintptr{r.Ptr(view) - r.Ptr(b), r.Ptr(inner) - r.Ptr(b)}, []int{512, 516})
		r.equal("length and capacity", []int{view.Len(), view.Cap()}, []int{3584, 3584})
		r.equal("an empty view's address", r.Ptr(need(b.Slice(4096, 0))(r)), 0)
		r.refused(view.Free(), gpumem.ErrNotOwner)
		r.refused(errorOf(view.Resize(r.S, 8)), gpumem.ErrNotOwner)
		r.Holds(inner, r.scribble(b)[516:])

		r.OK(b.Free())
		next := r.Own(a.Alloc(r.S, 4096)) // takes over the record
		want := r.scribble(next)
		r.refused(b.Free(), gpumem.ErrFreed)
		r.refused(inner.Fill(r.S, 0), gpumem.ErrFreed)
		r.Holds(next, want)
	})
}

func TestRetainKeepsMemoryUntilTheLastFree(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 1024))
		want := r.scribble(b)
		whole, part := r.Own(b.Retain()), r.Own(need(b.Slice(100, 200))(r).Retain())
		r.OK(b.Free())
		r.refused(b.Free(), gpumem.ErrFreed)
		r.Holds(whole, want)
		r.OK(whole.Free())
		r.refused(whole.Free(), gpumem.ErrFreed)
		r.Holds(part, want[100:300])

		r.refused(errorOf(part.Resize(r.S, 201)), gpumem.ErrNotOwner, "cannot grow past its 200 bytes")
		r.Holds(need(part.Resize(r.S, 50))(r), want[100:150])
		r.equal("in use", a.Stats().InUse, 1024)
		r.OK(part.Free())
		r.equal("in use after the last Free", a.Stats().InUse, 0)
	})
}

func TestHoldKeepsMemoryWhereItIs(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 1024))
		want := r.scribble(b)
		release := need(need(b.Slice(8, 8))(r).Hold())(r)
		defer release()
		r.refused(errorOf(b.Resize(r.S, 1025)), gpumem.ErrBusy, "Hold")
		r.refused(a.Close(), gpumem.ErrBusy, "1 hold")
		r.refused(r.Dev.Close(), gpumem.ErrBusy, "1 hold")
		r.Holds(need(b.Resize(r.S, 512))(r), want[:512])

		r.OK(b.Free())
		r.refused(errorOf(b.Hold()), gpumem.ErrFreed)
		r.equal("in use while held", a.Stats().InUse, 1024)
		release()
		release()
		r.equal("in use once released", a.Stats().InUse, 0)
		r.OK(a.Close())
	})
}

func TestResizeWithinCapacityKeepsTheAddress(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		b := r.Own(a.Alloc(r.S, 4096))
		want, at, tail := r.scribble(b), r.Ptr(b), need(b.Slice(2000, 100))(r)
		half := need(b.Resize(r.S, 2048))(r)
		r.equal("halved", []any{half.Len(), half.Cap(), r.Ptr(half)}, []any{2048, 4096, at})
		r.refused(tail.Fill(r.S, 0), "resized to 2048")
		r.refused(b.Fill(r.S, 0), "use the result of Resize")
		none := need(half.Resize(r.S, 0))(r)
		r.equal("emptied", []any{none.Len(), none.Cap(), r.Ptr(none)}, []any{0, 4096, 0})
		r.Holds(need(none.Resize(r.S, 4096))(r), want)
		r.OK(b.Free())
		r.equal("a freed buffer's capacity", b.Cap(), 0)
	})
}

func TestResizeMovesAndViewsFollow(t *testing.T) {
	newPair(t).eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		empty := r.Own(a.Alloc(r.S, 0))
		r.equal("an empty buffer", []any{r.Ptr(empty), a.Stats().Reserved}, []int{0, 0})
		b := need(empty.Resize(r.S, 1001))(r)
		want, at := r.scribble(b), r.Ptr(b)
		view, other := need(b.Slice(100, 50))(r), r.Own(b.Retain())

		grown := need(b.Resize(r.S, 1<<20+1))(r)
		if r.Ptr(grown) == at {
			r.Error("the buffer did not move")
		}
		r.equal("followers", []uintptr{r.Ptr(b), r.Ptr(view) - 100, r.Ptr(other)}, []uintptr{r.Ptr(grown), r.Ptr(grown), r.Ptr(grown)})
		r.equal("sizes", []int{grown.Len(), grown.Cap(), a.Stats().InUse, other.Len()}, []int{1<<20 + 1, 1<<20 + 1, 1<<20 + 1, 1001})
		r.Holds(b, want)
		r.Holds(view, want[100:150])

		r.OK(empty.Free(), other.Free()) // the first handle is still the owner
		r.refused(grown.Free(), gpumem.ErrFreed)
		r.equal("in use", a.Stats().InUse, 0)
	})
}

func TestResizeMovesAfterOtherStreamsHaveWritten(t *testing.T) {
	r := newPair(t)
	r.eachAllocator(func(r streamPair, a *gpumem.Allocator) {
		// A first move has CUDA load its kernels. Freeing Direct memory may wait, so that ends before the stall.
		b := need(r.Own(a.Alloc(r.S, 500)).Resize(r.S, 1001))(r)
		r.OK(b.Fill(r.S, 1))
		r.Sync(r.S)
		r.OK(errorOf(a.Trim(r.Ctx, 0)))

		resume := r.Stall(r.aside)
		r.OK(b.Fill(r.aside, 2), errorOf(b.Resize(r.S, 5000)))
		r.settle()
		resume()
		r.Holds(b, bytes.Repeat([]byte{2}, 1001))
		r.OK(b.Free(), a.Close())
	})
}

func TestFailedResizeChangesNothing(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		a := r.NewAllocator(gpumem.AllocatorConfig{Kind: kind, Limit: 2 << 20})
		x := need(gpumem.AsTensor(r.Own(a.Alloc(r.S, 1024)), dtype.Float32, 16, 16))(r)
		want, at := r.scribble(x.Buffer()), r.Ptr(x)
		same, err := x.Resize(r.S, 1<<20, 16)
		r.refused(err, gpumem.ErrOutOfMemory, "resize to 64.0 MiB")
		r.equal("after the failure", []any{same.Shape(), r.Ptr(same), a.Stats().InUse}, []any{x.Shape(), at, 1024})
		r.Holds(same.Buffer(), want)
	}
}

func TestReshapingKeepsOwnership(t *testing.T) {
	r := newPair(t)
	for name, reshape := range map[string]func(gpumem.Tensor) (gpumem.Tensor, error){
		"Reshape":   func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Reshape(2, -1) },
		"Squeeze":   func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Squeeze(-1) },
		"Unsqueeze": func(x gpumem.Tensor) (gpumem.Tensor, error) { return x.Unsqueeze(0) },
		"AsTensor":  func(x gpumem.Tensor) (gpumem.Tensor, error) { return gpumem.AsTensor(x.Buffer(), dtype.Int8, 3) },
		"Flatten":   gpumem.Tensor.Flatten,
	} {
		r.run(name, func(r streamPair) {
			x := r.Tensor(gpumem.GPU, dtype.Float32, 3, 4, 1)
			row := need(x.At(1))(r)
			r.refused(need(reshape(row))(r).Free(), gpumem.ErrNotOwner)
			kept := need(row.Retain())(r)
			r.OK(need(reshape(x))(r).Free())
			r.refused(x.Free(), gpumem.ErrFreed)
			r.refused(errorOf(reshape(row)), gpumem.ErrFreed)
			r.OK(need(reshape(kept))(r).Free())
		})
	}
}
