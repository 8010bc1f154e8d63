package gpumem

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Errors to test for with [errors.Is].
var (
	// ErrOutOfMemory means that a request did not fit. The allocator goes on working. See [OutOfMemoryError].
	ErrOutOfMemory = driver.ErrOutOfMemory
	// ErrFreed means that a handle's owner has been freed.
	ErrFreed = core.ErrFreed
	// ErrClosed means that something with a Close, such as a device or a stream, was used after it.
	ErrClosed = core.ErrClosed
	// ErrNotOwner means that a view was freed or resized.
	ErrNotOwner = core.ErrNotOwner
	// ErrNotHostVisible means that the CPU asked for the bytes of [GPU] memory.
	ErrNotHostVisible = core.ErrNotHostVisible
	// ErrReadOnly means that a read-only buffer was to be written.
	ErrReadOnly = core.ErrReadOnly
	// ErrBusy means that something, such as a [Buffer.Hold], is in the way for now.
	ErrBusy = core.ErrBusy
	// ErrAsleep means that an allocator or its buffer was used between [Allocator.Sleep] and [Allocator.Wake].
	ErrAsleep = core.ErrAsleep
	// ErrCapturing means that a call which a graph cannot hold was made on a stream that is capturing one. The capture
	// is unharmed. See [Stream.Capture].
	ErrCapturing = core.ErrCapturing
	// ErrDeviceLost means that a fatal error, such as a kernel's illegal address, has ended all work on the device.
	// Free and Close still work; CUDA needs a new process for anything else.
	ErrDeviceLost = driver.ErrDeviceLost
	// ErrLeak means that a Close found buffers that were never freed. It has released them.
	ErrLeak = core.ErrLeak
)

// OutOfMemoryError is the state of an allocator when a request did not fit, in bytes. [errors.As] finds it in the error
// of the call, whose own text says more. It wraps [ErrOutOfMemory].
type OutOfMemoryError struct {
	// Allocator is the name of the one that was short.
	Allocator string
	Requested int
	// InUse and Reserved are as in [Usage].
	InUse, Reserved int
	// Pending has been freed, but queued work may still touch it. Besides Breakdown.Pending it has what only another stream
	// could have had, and what competing allocators were about to give back.
	Pending int
	// Limit is the allocator's own, or 0 if it has none.
	Limit int
	// BudgetLimit and BudgetReserved are those of its [Budget], or 0 if it has none.
	BudgetLimit, BudgetReserved int
	// DeviceFree is the device's free memory, or -1 if the allocator does not draw on it.
	DeviceFree int
	// Bound is what the request ran into.
	Bound Bound
	// Breakdown divides Reserved.
	Breakdown Breakdown

	_ [0]func()
}

func outOfMemoryOf(e *core.OutOfMemory) *OutOfMemoryError {
	if e == nil {
		return nil
	}
	return &OutOfMemoryError{
		Allocator: e.Allocator, Requested: e.Requested, InUse: e.InUse, Reserved: e.Reserved, Pending: e.Pending,
		Limit: e.Limit, BudgetLimit: e.BudgetLimit, BudgetReserved: e.BudgetReserved, DeviceFree: e.DeviceFree,
		Bound: Bound(e.Bound), Breakdown: breakdownOf(e.Breakdown),
	}
}

// Error gives the main figures.
func (e *OutOfMemoryError) Error() string {
	if e == nil {
		return ErrOutOfMemory.Error()
	}
	return fmt.Sprintf("%v: %s asked of %q, which has %s in use and %s reserved",
		ErrOutOfMemory, bytesize.Format(e.Requested), e.Allocator, bytesize.Format(e.InUse), bytesize.Format(e.Reserved))
}

// Unwrap is [ErrOutOfMemory].
func (e *OutOfMemoryError) Unwrap() error { return ErrOutOfMemory }

// UnsupportedError says why a device lacks a feature and how to get it. It wraps [errors.ErrUnsupported].
type UnsupportedError struct {
	Feature Feature
	// Reason says why it is missing, and Fix what to do. Both are for people to read.
	Reason, Fix string

	_ [0]func()
}

// Error names the feature, the reason and the fix.
func (e *UnsupportedError) Error() string {
	if e == nil {
		return errors.ErrUnsupported.Error()
	}
	return (&driver.UnsupportedError{Feature: driver.Feature(e.Feature), Reason: e.Reason, Fix: e.Fix}).Error()
}

// Unwrap is [errors.ErrUnsupported].
func (e *UnsupportedError) Unwrap() error { return errors.ErrUnsupported }

// Any package may pass on an internal error, so the conversions to the types above hang on the errors themselves.
func init() {
	core.OutOfMemoryAs = func(e *core.OutOfMemory, target any) bool {
		public, wanted := target.(**OutOfMemoryError)
		if wanted {
			*public = outOfMemoryOf(e)
		}
		return wanted
	}
	driver.UnsupportedAs = func(e *driver.UnsupportedError, target any) bool {
		public, wanted := target.(**UnsupportedError)
		if wanted {
			*public = &UnsupportedError{Feature: Feature(e.Feature), Reason: e.Reason, Fix: e.Fix}
		}
		return wanted
	}
}

// opError puts what was asked in front of what stood in the way.
type opError struct {
	op    string
	cause error
}

func fail(op string, cause error) error {
	if cause == nil {
		return nil
	}
	return &opError{op, cause}
}

func failf(op, format string, args ...any) error { return &opError{op, fmt.Errorf(format, args...)} }

func (e *opError) Error() string { return "gpumem: " + e.op + ": " + e.cause.Error() }

func (e *opError) Unwrap() error { return e.cause }
