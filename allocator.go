package gpumem

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Allocator hands out buffers of one [Kind].
type Allocator core.Allocator

func (a *Allocator) core() *core.Allocator { return (*core.Allocator)(a) }

// Allocator is the device's default pool of a kind. It has no limit, and closes with the device. It is nil if kind is
// not valid.
func (d *Device) Allocator(kind Kind) *Allocator {
	return (*Allocator)(d.core().Default(driver.Kind(kind)))
}

// NewAllocator makes an allocator of its own, with its own limit and statistics.
func (d *Device) NewAllocator(config AllocatorConfig) (*Allocator, error) {
	a, err := d.core().NewAllocator(config.core(d))
	if config.Name == "" {
		return (*Allocator)(a), fail("new allocator", err)
	}
	return (*Allocator)(a), fail(fmt.Sprintf("new allocator %q", config.Name), err)
}

// Device is the device that the allocator belongs to.
func (a *Allocator) Device() *Device { return (*Device)(a.core().Device()) }

// String names the allocator and its device.
func (a *Allocator) String() string { return a.core().String() }

// AllocOption is a setting of [Allocator.Alloc].
type AllocOption func(*allocSettings)

type allocSettings struct {
	zeroed  bool
	maxSize int
}

// WithMaxSize makes a buffer that keeps its address while [Buffer.Resize] takes it anywhere from 0 to size bytes,
// mapping and unmapping pages with no copy. The maximum costs only addresses. It needs a [GPU] pool made of pages.
func WithMaxSize(size int) AllocOption { return func(s *allocSettings) { s.maxSize = size } }

// WithZeros clears the new buffer: [GPU] memory in stream order, and the other kinds at once. Otherwise it holds
// whatever its memory last held.
func WithZeros() AllocOption { return func(s *allocSettings) { s.zeroed = true } }

// Alloc takes size bytes, aligned to 256. A size of 0 gives a buffer with no memory.
//
// [GPU] memory is reused fastest on the stream that allocated it, but any stream may use it. For the other kinds, s
// may be nil. When the only memory left is that of freed buffers with work still queued, Alloc waits for up to
// [AllocatorConfig.MaxWait]; it then fails with [ErrOutOfMemory].
func (a *Allocator) Alloc(s *Stream, size int, opts ...AllocOption) (Buffer, error) {
	if len(opts) == 0 {
		if b := a.core().AllocWarm(s.core(), size); !b.IsZero() {
			return bufferOf(b), nil
		}
	}
	return a.allocCold(s, size, opts)
}

func (a *Allocator) allocCold(s *Stream, size int, opts []AllocOption) (Buffer, error) {
	settings := callargs.Apply(allocSettings{}, opts)
	b, err := core.Alloc(s.core(), core.Need{From: a.core(), Size: size, MaxSize: settings.maxSize})
	if err == nil && settings.zeroed {
		if err = ops.Clear(b, s.core()); err != nil {
			_ = b.Free() // It was live a moment ago, and the first error says more.
		}
	}
	if err != nil {
		return Buffer{}, a.failAlloc(size, err)
	}
	return bufferOf(b), nil
}

func (a *Allocator) failAlloc(size int, cause error) error {
	return a.fail("alloc "+bytesize.Format(size)+" from", cause)
}

// NewTensor takes a tensor whose elements are not cleared. For options, use Alloc and [AsTensor].
func (a *Allocator) NewTensor(s *Stream, t dtype.Type, dims ...int) (Tensor, error) {
	shape, size, err := layoutOf(t, dims)
	if err != nil {
		return Tensor{}, fail("new tensor", err)
	}
	b, err := a.Alloc(s, size)
	if err != nil {
		return Tensor{}, err
	}
	return Tensor{buf: b, shape: shape, elem: t}, nil
}

// Trim gives idle memory back to the system until at most keep bytes are reserved, and reports how much it gave. It
// waits for the work on buffers that were freed before the call, empties the streams' caches, and drops the records of
// closed streams. The default Pinned pool also gives back the device's idle staging memory, which neither keep nor the
// result counts.
func (a *Allocator) Trim(ctx context.Context, keep int) (released int, err error) {
	if err = callargs.CheckContext(ctx); err == nil {
		released, err = a.core().Trim(ctx, keep)
	}
	return released, a.fail("trim", err)
}

// ChunkSize is [AllocatorConfig.ChunkSize], or what SetChunkSize last set.
func (a *Allocator) ChunkSize() int { return a.core().ChunkSize() }

// SetChunkSize changes [AllocatorConfig.ChunkSize] for the chunks that a pool takes from now on. For an allocator
// that is not made of chunks, the error wraps [errors.ErrUnsupported].
func (a *Allocator) SetChunkSize(size int) error {
	return a.fail("set the chunk size of", a.core().SetChunkSize(size))
}

// Close waits for the work on the allocator's memory and releases it. Buffers that were still live are released too,
// and reported with [ErrLeak]. While a [Buffer.Hold] lasts it fails with [ErrBusy] and changes nothing. Closing again
// does nothing. A default pool refuses, since it closes with its device.
func (a *Allocator) Close() error { return a.fail("close", a.core().Close()) }

func (a *Allocator) fail(verb string, cause error) error {
	if cause == nil {
		return nil
	}
	return fail(verb+" "+a.core().String(), cause)
}
