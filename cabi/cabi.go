// Package cabi lets an engine that is written in C or C++ allocate from a [gpumem.Allocator], with no cgo.
//
// [Allocator.Functions] gives C function pointers. An engine that wants other signatures can have callbacks of the
// program's own, which call [Allocator.Alloc] and [Allocator.Free]. [Allocator.Buffer] turns an address that the engine
// returns into a buffer again.
//
// # Streams
//
// An engine names a stream by its handle, and 0 is the default stream. If the program has a [gpumem.Stream] open with that
// handle, the engine's memory is that stream's, in its captures too. So give the engine your stream, or adopt the engine's.
//
// Any other stream may be destroyed at any time. The GPU memory that it frees serves it again at once, but serves other
// streams only after a wait for the whole device. That wait happens when memory is short, at a Trim, Sleep or Close, after 64
// such streams have ended, and when much freed memory serves no stream without it. It would break a capture that gpumem has not
// been told of.
package cabi

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/engine"
)

// ErrUnknownAddress means that an address is not in a live block of the [Allocator].
var ErrUnknownAddress = engine.ErrUnknownAddress

var errNoAllocator = errors.New("the allocator is nil; get one from cabi.New")

// Allocator hands out a [gpumem.Allocator]'s memory by address. Any goroutine or C thread may use it.
type Allocator struct {
	table    engine.Table
	pool     *engine.Pool
	context  uintptr
	failures failures
}

// New leaves a as it is: Go code can go on using it, under the same limit.
func New(a *gpumem.Allocator) (*Allocator, error) {
	from := (*core.Allocator)(a)
	if from.Device() == nil || from.Closed() {
		return nil, fail(fmt.Errorf("new: %v is not open; pass one from Device.Allocator or Device.NewAllocator", from))
	}
	c := new(Allocator)
	c.pool = c.table.NewDevice(from.Device()).NewPool(from)
	c.context = uintptr(lastContext.Add(1))
	contexts.Store(c.context, c)
	return c, nil
}

func fail(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("cabi: %w", cause)
}

func (c *Allocator) check() error {
	if c == nil || c.pool == nil {
		return fail(errNoAllocator)
	}
	return nil
}

// Alloc returns memory for work on a stream, as [gpumem.Allocator.Alloc] does, or 0 for a size of 0. The alignment is 0 or
// a power of two up to 2 MiB, and counts as at least 256.
func (c *Allocator) Alloc(stream uintptr, size, alignment int) (uintptr, error) {
	if err := c.check(); err != nil {
		return 0, err
	}
	ptr, err := c.pool.Alloc(stream, size, alignment)
	return ptr, fail(err)
}

// Free takes a result of Alloc, and does not wait. The memory is reused only after the work that has been queued by now on
// its stream, and on those given to RecordStream. Freeing 0 does nothing.
func (c *Allocator) Free(ptr uintptr) error {
	if err := c.check(); err != nil {
		return err
	}
	return fail(c.table.Free(ptr))
}

// RecordStream says that another stream uses the block in which ptr lies. It does not order the streams.
func (c *Allocator) RecordStream(ptr, stream uintptr) error {
	if err := c.check(); err != nil {
		return err
	}
	return fail(c.table.RecordStream(ptr, stream))
}

// Buffer is a view from any address in a live block to the end of that block. It is valid until the engine frees the block;
// [gpumem.Buffer.Retain] keeps the memory for longer.
func (c *Allocator) Buffer(ptr uintptr) (gpumem.Buffer, error) {
	if err := c.check(); err != nil {
		return gpumem.Buffer{}, err
	}
	view, err := c.table.Buffer(ptr)
	return gpumem.Buffer(view.Handle()), fail(err)
}

// Err is the latest failure of one of the C functions, on any thread, or nil. Engines tend to report only that they got no
// memory, and this says why.
func (c *Allocator) Err() error {
	if err := c.check(); err != nil {
		return err
	}
	return c.failures.latest()
}

// Close frees the blocks that are still live, and reports them with [gpumem.ErrLeak]. Close the engine first. The C functions
// can still be called afterwards, and fail. The [gpumem.Allocator] stays open.
func (c *Allocator) Close() error {
	if c.check() != nil {
		return nil //nolint:nilerr // There is nothing to close.
	}
	contexts.Delete(c.context)
	if err := errors.Join(c.pool.Revoke(), c.pool.Device().Close()); err != nil {
		return fail(fmt.Errorf("close: %w", err))
	}
	return nil
}
