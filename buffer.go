package gpumem

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/ops"
)

// Buffer is bytes of any [Kind]: a small value, like a slice, that is checked at each use.
//
// A Buffer is an owner or a view. Alloc, Wrap and Retain give owners, and each owner is freed once. Slice gives a
// view, which is valid as long as the owner that it came from. The zero Buffer holds nothing, and its Free does nothing.
//
// Owners and views outlast [Allocator.Sleep], but until Wake their bytes are out of reach, with [ErrAsleep].
//
// To move a Go slice in or out, use [Buffer.WriterAt] and [Buffer.ReaderAt], or [AsTensor] with [Upload] and
// [Download].
type Buffer core.Handle

func bufferOf(b core.Buffer) Buffer { return Buffer(b.Handle()) }

func (b Buffer) core() core.Buffer { return core.Handle(b).Buffer() }

// Len is the length in bytes.
func (b Buffer) Len() int { return b.core().Len() }

// Cap is the length up to which Resize keeps the address. A view's is its length, and a freed buffer's is 0.
func (b Buffer) Cap() int { return b.core().Cap() }

// Kind is where the memory lives.
func (b Buffer) Kind() Kind { return Kind(b.core().Kind()) }

// Device is nil for the zero Buffer.
func (b Buffer) Device() *Device { return (*Device)(b.core().Allocator().Device()) }

// Stream is the stream on which the memory was allocated or last moved. It is nil if there was none.
func (b Buffer) Stream() *Stream { return (*Stream)(b.core().Stream()) }

// ReadOnly reports whether writes to the buffer fail with [ErrReadOnly].
func (b Buffer) ReadOnly() bool { return b.core().ReadOnly() }

// String describes the buffer, not its contents.
func (b Buffer) String() string {
	if b.core().IsZero() {
		return "Buffer(none)"
	}
	return fmt.Sprintf("Buffer(%s, %v on %s)", bytesize.Format(b.Len()), b.Kind(), b.Device().Info().Name)
}

// Slice is a view of size bytes from offset.
func (b Buffer) Slice(offset, size int) (Buffer, error) {
	view, err := b.core().Slice(offset, size)
	return bufferOf(view), fail("slice", err)
}

// Resize changes an owner's length and keeps its contents; new bytes are not cleared. Use the result. The old handle
// is still the same owner, so an earlier `defer b.Free()` is right.
//
// Beyond Cap, the contents move to new memory in the order of s, after the work of every stream that has used them.
// Views and other owners follow the move, and a view past the new end fails. A failed Resize changes nothing and
// returns b.
//
// A buffer made [WithMaxSize] never moves. Shrinking it returns pages to its pool once their work has finished, unless
// another owner, a hold or a graph may still reach them.
//
// Growth that does not fit fails as [Allocator.Alloc] does. It does not wait for a Free, but it calls the allocator's
// evictor. In a pool of chunks, a buffer of 8 MiB or more first waits for the copy of its last move, for at most 4 ms a
// MiB and [AllocatorConfig.MaxWait], so that a loop of them does not pile up old chunks.
func (b Buffer) Resize(s *Stream, size int) (Buffer, error) {
	resized, err := b.core().Resize(s.core(), size)
	if err != nil {
		return b, fail("resize to "+bytesize.Format(size), err)
	}
	return bufferOf(resized), nil
}

// Retain makes another owner of the same bytes, from an owner or a view. The memory lives until the last owner has
// been freed.
func (b Buffer) Retain() (Buffer, error) {
	owner, err := b.core().Retain()
	return bufferOf(owner), fail("retain", err)
}

// Hold keeps the memory where it is until release is called, for code that keeps a result of Ptr or Bytes. Until
// then a Free is put off, and [Allocator.Sleep] or a Resize that would move it fails with [ErrBusy]. Calling release
// again does nothing.
func (b Buffer) Hold() (release func(), err error) {
	release, err = b.core().Hold()
	return release, fail("hold", err)
}

// Ptr is the address, for work that is queued on s from now until the Free. It is 0 for an empty buffer. The address
// is unchecked, and expires at Free, at a Resize that moves and at [Allocator.Sleep]; see [Buffer.Hold]. The
// memory's reuse then waits for all the work that s gets before the Free, even if that does not touch it.
func (b Buffer) Ptr(s *Stream) (uintptr, error) {
	addr, err := b.core().Ptr(s.core())
	return addr, fail("ptr", err)
}

// Bytes is the memory itself, unless it is [GPU] memory. It does not wait for queued work. The slice is unchecked and
// expires as a Ptr does; that of a read-only buffer must not be written.
func (b Buffer) Bytes() ([]byte, error) {
	data, err := b.core().Bytes()
	return data, fail("bytes", err)
}

// CopyFrom queues a copy of src, which has the same length, is of any kind, and does not overlap b.
func (b Buffer) CopyFrom(s *Stream, src Buffer) error {
	return fail("copy", ops.CopyFrom(b.core(), s.core(), src.core()))
}

// Fill queues setting every byte to value.
func (b Buffer) Fill(s *Stream, value byte) error {
	return fail("fill", ops.Fill(b.core(), s.core(), uint64(value), 1))
}

// Prefetch queues a migration of [Managed] memory to [GPU] or [Host], ahead of its use there.
func (b Buffer) Prefetch(s *Stream, to Kind) error {
	return fail("prefetch", ops.Prefetch(b.core(), s.core(), driver.Kind(to)))
}

// Advise gives the driver a hint about [Managed] memory. Hints apply to whole pages of the system's, and a pool's
// pages keep them after Free; a [Direct] allocator keeps each buffer's apart.
func (b Buffer) Advise(advice Advice) error {
	return fail("advise", ops.Advise(b.core(), driver.Advice(advice)))
}

// Free gives up an owner's share. It does not wait: the memory is reused only after the work that has been queued on
// it. Afterwards the owner and its views fail with [ErrFreed].
func (b Buffer) Free() error {
	if err := b.core().Free(); err != nil {
		return &opError{"free", err}
	}
	return nil
}
