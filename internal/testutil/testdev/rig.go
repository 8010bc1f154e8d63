package testdev

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const (
	rigTimeout   = time.Minute
	stallTimeout = 10 * time.Second
)

// Rig is a test with a device and a stream. Its methods fail the test at an error, and the memory that they allocate
// is freed when the test ends. A test package that needs more embeds it in a type of its own.
type Rig struct {
	testing.TB
	Ctx context.Context // has a deadline, so that a hang becomes a failure
	Dev *gpumem.Device
	S   *gpumem.Stream
}

// NewRig makes a rig on a device from Open.
func NewRig(tb testing.TB) Rig { tb.Helper(); return RigOn(tb, Open(tb)) }

// RigOn makes a rig with a new stream of dev.
func RigOn(tb testing.TB, dev *gpumem.Device) Rig {
	tb.Helper()
	return Rig{Dev: dev, S: NewStream(tb, dev)}.For(tb)
}

// For is r for another test, such as a subtest, with a fresh deadline.
func (r Rig) For(tb testing.TB) Rig {
	r.TB, r.Ctx = tb, tb.Context()
	return r.Within(rigTimeout)
}

// Within is r with a context that ends after d at the latest.
func (r Rig) Within(d time.Duration) Rig {
	ctx, cancel := context.WithTimeout(r.Ctx, d)
	r.Cleanup(cancel)
	r.Ctx = ctx
	return r
}

// On is r with another stream.
func (r Rig) On(s *gpumem.Stream) Rig { r.S = s; return r }

// OnHost reports whether the device is the host device.
func (r Rig) OnHost() bool { return r.Dev.Info().Backend == "host" }

// OK ends the test at any error.
func (r Rig) OK(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		r.Helper()
		r.Fatal(err)
	}
}

// Is ends the test unless errors.Is(err, want). A nil want asks for no error.
func (r Rig) Is(err, want error) {
	if !errors.Is(err, want) {
		r.Helper()
		r.Fatalf("got %v, want %v", err, want)
	}
}

// Fails is [must.Fail].
func (r Rig) Fails(err, kind error, words ...string) { r.Helper(); must.Fail(r, err, kind, words...) }

// NewStream makes a stream that closes with the device.
func (r Rig) NewStream() *gpumem.Stream { r.Helper(); return NewStream(r, r.Dev) }

// Sync waits for each stream.
func (r Rig) Sync(streams ...*gpumem.Stream) {
	r.Helper()
	for _, s := range streams {
		r.OK(s.Sync(r.Ctx))
	}
}

// Stall is [Stall] with a time limit, so that a call which wrongly waits for s fails the test instead of hanging it.
func (r Rig) Stall(s *gpumem.Stream) (resume func()) {
	r.Helper()
	release := Stall(r, s)
	watchdog := time.AfterFunc(stallTimeout, func() { r.Error("a call waited for a stalled stream"); release() })
	resume = func() { watchdog.Stop(); release() }
	r.Cleanup(resume)
	return resume
}

// StillWaits checks that the work on s does not finish in the next moments.
func (r Rig) StillWaits(s *gpumem.Stream) {
	r.Helper()
	r.Is(s.Sync(r.Within(50*time.Millisecond).Ctx), context.DeadlineExceeded)
}

// NewAllocator makes an allocator that closes with the device.
func (r Rig) NewAllocator(config gpumem.AllocatorConfig) *gpumem.Allocator {
	r.Helper()
	a, err := r.Dev.NewAllocator(config)
	r.OK(err)
	return a
}

// Own takes the results of an allocation, and frees b at the end of the test unless the test has.
func (r Rig) Own(b gpumem.Buffer, err error) gpumem.Buffer {
	r.Helper()
	r.OK(err)
	r.Cleanup(func() { _ = b.Free() })
	return b
}

// Alloc takes a buffer from the device's default allocator of a kind.
func (r Rig) Alloc(kind gpumem.Kind, size int) gpumem.Buffer {
	r.Helper()
	return r.Own(r.Dev.Allocator(kind).Alloc(r.S, size))
}

// Tensor is Alloc for a tensor.
func (r Rig) Tensor(kind gpumem.Kind, elem dtype.Type, dims ...int) gpumem.Tensor {
	r.Helper()
	x, err := r.Dev.Allocator(kind).NewTensor(r.S, elem, dims...)
	r.Own(x.Buffer(), err)
	return x
}

// Free frees each buffer now.
func (r Rig) Free(buffers ...gpumem.Buffer) {
	r.Helper()
	for _, b := range buffers {
		r.OK(b.Free())
	}
}

// View is a part of b.
func (r Rig) View(b gpumem.Buffer, offset, size int) gpumem.Buffer {
	r.Helper()
	view, err := b.Slice(offset, size)
	r.OK(err)
	return view
}

// Ptr is the address of a buffer or a tensor, for use on r.S.
func (r Rig) Ptr(of interface {
	Ptr(*gpumem.Stream) (uintptr, error)
}) uintptr {
	r.Helper()
	ptr, err := of.Ptr(r.S)
	r.OK(err)
	return ptr
}

// Addr is b's address. Unlike Ptr, it does not count as a use on any stream.
func (r Rig) Addr(b gpumem.Buffer) uintptr {
	r.Helper()
	addr, err := core.Handle(b).Buffer().Addr()
	r.OK(err)
	return addr
}

// Write copies data to the start of b, in the order of r.S.
func (r Rig) Write(b gpumem.Buffer, data []byte) {
	r.Helper()
	_, err := b.WriterAt(r.Ctx, r.S).WriteAt(data, 0)
	r.OK(err)
}

// Read is b's contents, in the order of r.S.
func (r Rig) Read(b gpumem.Buffer) []byte {
	r.Helper()
	data := make([]byte, b.Len())
	r.OK(gpumem.Download(r.Ctx, r.S, data, AsBytes(b)))
	return data
}

// Holds checks b's contents. The test goes on, so that one run on a GPU reports every wrong result.
func (r Rig) Holds(b gpumem.Buffer, want []byte) {
	r.Helper()
	if err := testkit.Compare(r.Read(b), want); err != nil {
		r.Errorf("%v: %v", b, err)
	}
}

// AsBytes is b as a tensor of bytes.
func AsBytes(b gpumem.Buffer) gpumem.Tensor {
	return must.Get(gpumem.AsTensor(b, dtype.Uint8, b.Len()))
}

// ReadAll is b's contents, for callers that handle the error themselves.
func ReadAll(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]byte, error) {
	data := make([]byte, b.Len())
	_, err := b.ReaderAt(ctx, s).ReadAt(data, 0)
	return data, err
}
