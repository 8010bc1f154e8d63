package gpumem

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Stream is a queue of work that runs in order, and apart from other streams. Calls that queue work return before
// it has run.
type Stream core.Stream

func (s *Stream) core() *core.Stream { return (*core.Stream)(s) }

// StreamOption is a setting of [Device.NewStream] or [Device.AdoptStream].
type StreamOption func(*streamSettings)

type streamSettings struct {
	priority int
	owned    bool
}

// WithPriority sets a new stream's priority. As in CUDA, a lower number runs first and 0 is the default and lowest;
// numbers beyond the device's range count as its ends. AdoptStream refuses it.
func WithPriority(priority int) StreamOption {
	return func(s *streamSettings) { s.priority = priority }
}

// WithOwnership makes Close destroy an adopted stream. A new stream is always destroyed.
func WithOwnership() StreamOption { return func(s *streamSettings) { s.owned = true } }

// NewStream makes a stream. It does not synchronise with CUDA's default stream.
func (d *Device) NewStream(opts ...StreamOption) (*Stream, error) {
	s, err := d.core().NewStream(callargs.Apply(streamSettings{}, opts).priority)
	return (*Stream)(s), fail("new stream", err)
}

// AdoptStream wraps a CUstream or cudaStream_t that another library made; 0 is the legacy default stream. The handle
// must stay valid until Close has returned.
func (d *Device) AdoptStream(handle uintptr, opts ...StreamOption) (*Stream, error) {
	settings := callargs.Apply(streamSettings{}, opts)
	if settings.priority != 0 {
		return nil, fail("adopt stream", errors.New("a stream that exists keeps its priority"))
	}
	s, err := d.core().AdoptStream(handle, settings.owned)
	return (*Stream)(s), fail("adopt stream", err)
}

// Device is the device that the stream runs on.
func (s *Stream) Device() *Device { return (*Device)(s.core().Device()) }

// Handle is the CUstream, which is also a cudaStream_t, for other CUDA libraries. It is valid until Close.
func (s *Stream) Handle() uintptr { return s.core().LendHandle() }

// String names the stream by its handle and its device.
func (s *Stream) String() string {
	if s.Device() == nil {
		return "no stream"
	}
	return fmt.Sprintf("stream %#x on %v", s.core().Handle(), s.Device())
}

// Alloc takes size bytes from the device's default [GPU] pool. See [Allocator.Alloc].
func (s *Stream) Alloc(size int, opts ...AllocOption) (Buffer, error) {
	a := s.core().Device().Default(driver.GPU)
	if len(opts) == 0 {
		if b := a.AllocWarm(s.core(), size); !b.IsZero() {
			return bufferOf(b), nil
		}
	}
	if a == nil {
		return Buffer{}, fail("alloc", s.core().Check())
	}
	return (*Allocator)(a).allocCold(s, size, opts)
}

// NewTensor takes a tensor from the device's default [GPU] pool. Its elements are not cleared.
func (s *Stream) NewTensor(t dtype.Type, dims ...int) (Tensor, error) {
	if s.Device() == nil {
		return Tensor{}, fail("new tensor", s.core().Check())
	}
	return s.Device().Allocator(GPU).NewTensor(s, t, dims...)
}

// Record moves e to the present end of the stream. Inside a capture, e then stands for a point in the graph.
func (s *Stream) Record(e *Event) error { return fail("record event", s.core().Record(e.core())) }

// Wait makes work queued from now on wait for e's latest Record. It does not block the caller.
//
// If that Record was inside a capture, s becomes a branch of that capture until it ends; see [Stream.Capture]. A capturing
// stream can wait only for events of its own capture, and fails with [ErrCapturing] for others.
func (s *Stream) Wait(e *Event) error { return fail("wait for event", s.core().Wait(e.core())) }

// Sync waits for the work queued so far.
func (s *Stream) Sync(ctx context.Context) error {
	if err := callargs.CheckContext(ctx); err != nil {
		return fail("sync stream", err)
	}
	return fail("sync stream", s.core().Sync(ctx))
}

// Run queues a call of fn, on another goroutine, with the bytes of the buffers. Later work on the stream waits until
// it returns. The buffers must be of a kind that the CPU may touch, except on the host device, where Run stands in
// for a kernel.
//
// fn must not keep the bytes, write those of a read-only buffer, or wait for the device. If it returns an error,
// later work still runs, and every later Sync and Download on the stream reports that error.
func (s *Stream) Run(fn func(data [][]byte) error, buffers ...Buffer) error {
	handles := make([]core.Buffer, len(buffers))
	for i, b := range buffers {
		handles[i] = b.core()
	}
	return fail("run", s.core().Run(fn, handles))
}

// Close returns without waiting: queued work still runs, and buffers allocated on the stream stay valid. The memory
// that it had cached serves other streams once the work on it has finished. Closing again does nothing.
func (s *Stream) Close() error { return fail("close stream", s.core().Close()) }
