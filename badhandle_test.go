package gpumem_test

import (
	"maps"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// outcomes has the error of every call that takes a handle. The other arguments are sound.
type outcomes map[string]error

func (r streamPair) allRefused(calls outcomes, causes ...any) {
	r.Helper()
	for name, err := range calls {
		r.run(name, func(r streamPair) { r.refused(err, causes...) })
	}
}

func doNothing([][]byte) error { return nil }

func (r streamPair) byteTensor() gpumem.Tensor { return r.Tensor(gpumem.Managed, dtype.Uint8, 1, 8) }

// queuedCalls puts work on s that uses x, which is like a byteTensor.
func (r streamPair) queuedCalls(s *gpumem.Stream, x gpumem.Tensor) outcomes {
	b, sound := x.Buffer(), r.byteTensor()
	return outcomes{
		"Ptr": errorOf(x.Ptr(s)), "Buffer.Fill": b.Fill(s, 0), "Fill": gpumem.Fill(s, x, byte(0)), "Prefetch": b.Prefetch(s, gpumem.GPU),
		"Buffer.Resize": errorOf(b.Resize(s, 9)), "Resize": errorOf(x.Resize(s, 9)), "Run": s.Run(doNothing, b),
		"copy to buffer": b.CopyFrom(s, sound.Buffer()), "copy from buffer": sound.Buffer().CopyFrom(s, b),
		"copy to": x.CopyFrom(s, sound), "copy from": sound.CopyFrom(s, x),
		"block to": x.CopyBlock(s, sound, gpumem.Block{}), "block from": sound.CopyBlock(s, x, gpumem.Block{}),
		"Upload": gpumem.Upload(r.Ctx, s, x, make([]byte, 8)), "Download": gpumem.Download(r.Ctx, s, make([]byte, 8), x),
		"Clone": errorOf(x.Clone(s, r.Dev.Allocator(gpumem.Host))), "Text": errorOf(x.Text(r.Ctx, s)),
	}
}

func (r streamPair) tensorCalls(x gpumem.Tensor) outcomes {
	b, calls := x.Buffer(), r.queuedCalls(r.S, x)
	maps.Copy(calls, outcomes{
		"Buffer.Slice": errorOf(b.Slice(0, 0)), "Hold": errorOf(b.Hold()), "Bytes": errorOf(b.Bytes()), "Advise": b.Advise(gpumem.NoAdvice),
		"AsTensor": errorOf(gpumem.AsTensor(b, dtype.Uint8, 0)), "Retain": errorOf(x.Retain()), "Values": errorOf(gpumem.Values[byte](x)),
		"At": errorOf(x.At(0)), "Slice": errorOf(x.Slice(0, 1)), "Reshape": errorOf(x.Reshape(8)), "Flatten": errorOf(x.Flatten()),
		"Squeeze": errorOf(x.Squeeze(0)), "Unsqueeze": errorOf(x.Unsqueeze(1)),
	})
	return calls
}

func (r streamPair) streamCalls(s *gpumem.Stream) outcomes {
	e, calls := need(r.Dev.NewEvent())(r), r.queuedCalls(s, r.byteTensor())
	maps.Copy(calls, outcomes{
		"Alloc": errorOf(s.Alloc(8)), "NewTensor": errorOf(s.NewTensor(dtype.Int8)), "Record": s.Record(e), "Wait": s.Wait(e),
		"Sync": s.Sync(r.Ctx), "Allocator.Alloc": errorOf(r.Dev.Allocator(gpumem.GPU).Alloc(s, 8)),
		"empty Text": errorOf(r.Tensor(gpumem.GPU, dtype.Int8, 0).Text(r.Ctx, s)),
	})
	return calls
}

func (r streamPair) eventCalls(e *gpumem.Event) outcomes {
	return outcomes{
		"Record": r.S.Record(e), "Wait": r.S.Wait(e), "Done": errorOf(e.Done()), "Sync": e.Sync(r.Ctx), "Since": errorOf(e.Since(e)),
	}
}

func (r streamPair) allocatorCalls(a *gpumem.Allocator) outcomes {
	return outcomes{
		"Alloc": errorOf(a.Alloc(r.S, 8)), "empty Alloc": errorOf(a.Alloc(r.S, 0)), "NewTensor": errorOf(a.NewTensor(r.S, dtype.Int8)),
		"Trim": errorOf(a.Trim(r.Ctx, 0)), "SetChunkSize": a.SetChunkSize(0), "Segments": errorOf(a.Segments()),
		"Clone": errorOf(r.byteTensor().Clone(r.S, a)),
	}
}

func deviceCalls(dev *gpumem.Device) outcomes {
	return outcomes{
		"NewStream": errorOf(dev.NewStream()), "AdoptStream": errorOf(dev.AdoptStream(0)), "NewEvent": errorOf(dev.NewEvent()),
		"NewAllocator": errorOf(dev.NewAllocator(gpumem.AllocatorConfig{})), "Available": errorOf(dev.Available()),
		"KindOf": errorOf(dev.KindOf(0)), "Wrap": errorOf(dev.Wrap(0, 0)), "Require": dev.Require(gpumem.FeatureDriverPool),
		"Do": dev.Do(func() error { return nil }),
	}
}

func TestNilAndZeroHandles(t *testing.T) {
	r := newPair(t)
	for _, dev := range []*gpumem.Device{nil, {}} {
		r.allRefused(deviceCalls(dev), "the device is nil")
		r.equal("device", []any{dev.Info().Name, dev.Stats().Allocators, dev.Allocator(gpumem.GPU) == nil, dev.Close()}, "[ [] true <nil>]")
	}
	for _, s := range []*gpumem.Stream{nil, {}} {
		r.allRefused(r.streamCalls(s), "the stream is nil")
		r.equal("stream", []any{s.Handle(), s, s.Device() == nil, s.Close()}, "[0 no stream true <nil>]")
	}
	for _, e := range []*gpumem.Event{nil, {}} {
		r.allRefused(r.eventCalls(e), "the event is nil")
		r.equal("event", []any{e.Handle(), e.Close()}, "[0 <nil>]")
	}
	for _, a := range []*gpumem.Allocator{nil, {}, r.Dev.Allocator(9)} {
		r.allRefused(r.allocatorCalls(a), "the allocator is nil")
		r.equal("allocator", []any{a.Stats().Allocs, a.ChunkSize(), a.Device() == nil, a.Close()}, "[0 0 true <nil>]")
	}
	var x gpumem.Tensor
	b := x.Buffer()
	r.allRefused(r.tensorCalls(x), "is the zero value")
	r.equal("tensor", []any{x.Len(), x.Rank(), x.Dim(0), x.Shape(), x.Strides(), x.Free()}, "[0 0 0 [] [] <nil>]")
	r.equal("buffer", []any{b.Len(), b.Cap(), b.ReadOnly(), b.Device() == nil, b.Stream() == nil, b.Free()}, "[0 0 false true true <nil>]")
}

func TestStaleHandles(t *testing.T) {
	r := newPair(t)
	x := r.byteTensor()
	view := need(x.At())(r)
	r.OK(x.Free())
	r.allRefused(r.tensorCalls(x), gpumem.ErrFreed)
	r.allRefused(r.tensorCalls(view), gpumem.ErrFreed)
}

func TestClosedHandles(t *testing.T) {
	r := newPair(t)
	a, e := r.NewAllocator(gpumem.AllocatorConfig{Name: "kv"}), need(r.Dev.NewEvent())(r)
	x := need(a.NewTensor(r.S, dtype.Uint8, 1, 8))(r)
	r.OK(r.Own(r.aside.Alloc(8)).Free()) // so that the pool is warm for it
	r.refused(a.Close(), gpumem.ErrLeak, `1 buffer of 8 B in pool "kv"`)
	r.OK(a.Close(), e.Close(), r.aside.Close())
	r.allRefused(r.allocatorCalls(a), gpumem.ErrClosed, `the allocator "kv" is closed`)
	r.allRefused(r.tensorCalls(x), gpumem.ErrClosed, `the allocator "kv" is closed`)
	r.allRefused(r.eventCalls(e), gpumem.ErrClosed, "the event is closed")
	r.allRefused(r.streamCalls(r.aside), gpumem.ErrClosed, "the stream is closed")
}

func TestChildrenOfAClosedDevice(t *testing.T) {
	r, gone := newPair(t), newPair(t)
	a, e, x := gone.NewAllocator(gpumem.AllocatorConfig{}), need(gone.Dev.NewEvent())(r), gone.byteTensor()
	r.OK(gone.Alloc(gpumem.GPU, 8).Free())
	r.refused(gone.Dev.Close(), gpumem.ErrLeak, `1 buffer of 8 B in pool "managed"`)
	for _, calls := range []outcomes{
		deviceCalls(gone.Dev), r.streamCalls(gone.S), r.eventCalls(e), r.allocatorCalls(a), r.queuedCalls(gone.S, x),
		{"Free": x.Free(), "At": errorOf(x.At(0)), "Bytes": errorOf(x.Buffer().Bytes())},
	} {
		r.allRefused(calls, gpumem.ErrClosed, "the device is closed")
	}
	r.OK(gone.Dev.Close(), gone.S.Close(), a.Close(), e.Close())
}

func TestHandlesOfAnotherDevice(t *testing.T) {
	r, dev := newPair(t), need(gpumem.Open("host"))(t)
	t.Cleanup(func() { r.OK(dev.Close()) })
	other := streamPair{Rig: testdev.RigOn(t, dev)}
	e := need(dev.NewEvent())(r)
	r.allRefused(r.queuedCalls(r.S, other.byteTensor()), "the buffer belongs to another device", "host")
	r.refused(errorOf(other.Tensor(gpumem.GPU, dtype.Int8, 0).Text(r.Ctx, r.S)), "the buffer belongs to another device")
	r.allRefused(outcomes{"Record": r.S.Record(e), "Wait": r.S.Wait(e)}, "the event belongs to another device")
	for _, kind := range everyKind {
		r.OK(r.Alloc(kind, 8).Free(), other.Alloc(kind, 8).Free())
		r.refused(errorOf(dev.Allocator(kind).Alloc(r.S, 8)), "the stream belongs to another device")
	}
	r.equal("bytes left by the failed Clone", r.Dev.Stats().Kinds[gpumem.Host].InUse, 0)
}
