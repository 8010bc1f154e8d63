package core

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// The root package documents these.
var (
	ErrFreed          = errors.New("the buffer has been freed")
	ErrClosed         = timeline.ErrClosed
	ErrNotOwner       = errors.New("a view does not own its memory")
	ErrNotHostVisible = errors.New("the CPU cannot touch GPU memory; download it, or allocate Pinned memory")
	ErrReadOnly       = errors.New("the buffer is read-only")
	ErrBusy           = errors.New("busy")
	ErrLeak           = errors.New("buffers were never freed")
)

var (
	errDeviceClosed = fmt.Errorf("the device is %w", ErrClosed)
	errStreamClosed = fmt.Errorf("the stream is %w", ErrClosed)
	errEventClosed  = fmt.Errorf("the event is %w", ErrClosed)
	errNoDevice     = errors.New("the device is nil; get one from Open")
	errNoStream     = errors.New("the stream is nil; get one from Device.NewStream")
	errNoEvent      = errors.New("the event is nil; get one from Device.NewEvent")
	errNoAllocator  = errors.New("the allocator is nil; get one from Device.Allocator, with a valid Kind, or Device.NewAllocator")
	errNoBuffer     = errors.New("the buffer is the zero value; it was never allocated")
)

// OtherDeviceError refuses something, named by what, that belongs to the wrong device.
func OtherDeviceError(what string, its, ours *Device) error {
	if its.name == ours.name {
		return fmt.Errorf("the %s belongs to another device: a different Open of %s", what, its.name)
	}
	return fmt.Errorf("the %s belongs to another device: %s, not %s", what, its.name, ours.name)
}

// OutOfMemory is the state of an allocator when a request failed. The root package documents the fields.
type OutOfMemory struct {
	Allocator                                              string
	Requested, InUse, Reserved, Limit, Pending, DeviceFree int
	BudgetLimit, BudgetReserved                            int
	Buffers                                                int64

	// Refusal is the device's or the resource's own error, or nil when the limit was in the way.
	Refusal error
	// PageSize is set for a paged pool.
	PageSize int

	// never is the advice for a request that would not fit even if all else were freed.
	never   string
	holders string
}

// Unwrap lets a Resource's author find their own error, which wraps ErrOutOfMemory too.
func (e *OutOfMemory) Unwrap() error {
	if errors.Is(e.Refusal, driver.ErrOutOfMemory) {
		return e.Refusal
	}
	return driver.ErrOutOfMemory
}

// As lets errors.As find the root package's form of the error.
func (e *OutOfMemory) As(target any) bool { return OutOfMemoryAs != nil && OutOfMemoryAs(e, target) }

// OutOfMemoryAs is set by the root package, whose types this one cannot import.
var OutOfMemoryAs func(e *OutOfMemory, target any) bool

func (e *OutOfMemory) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "out of memory: %s is in use by %s", bytesize.Format(e.InUse), display.Count(e.Buffers, "buffer"))
	if e.Limit > 0 {
		fmt.Fprintf(&text, ", and %s of the %s limit is free", bytesize.Format(max(e.Limit-e.InUse, 0)), bytesize.Format(e.Limit))
	} else {
		fmt.Fprintf(&text, ", and %s more is reserved and free", bytesize.Format(max(e.Reserved-e.InUse, 0)))
	}
	if e.Pending > 0 {
		fmt.Fprintf(&text, " (%s of it is pending, until queued work has finished)", bytesize.Format(e.Pending))
	} else if e.Refusal == nil && e.PageSize > 0 && e.Limit-e.InUse >= e.Requested {
		fmt.Fprintf(&text, " (but not in enough whole pages of %s)", bytesize.Format(e.PageSize))
	}
	if e.BudgetLimit > 0 {
		fmt.Fprintf(&text, "; %s of its %s budget is reserved", bytesize.Format(e.BudgetReserved), bytesize.Format(e.BudgetLimit))
	}
	if e.DeviceFree >= 0 {
		fmt.Fprintf(&text, "; the device has %s free", bytesize.Format(e.DeviceFree))
	}
	if e.Refusal != nil && e.Refusal != driver.ErrOutOfMemory { //nolint:errorlint // The bare error adds nothing.
		fmt.Fprintf(&text, " (%v)", e.Refusal)
	}
	switch {
	case e.never != "":
		text.WriteString("; it can never fit: " + e.never)
	case e.Pending > 0:
		text.WriteString("; let the streams catch up, or free some")
	case e.Refusal == nil && e.BudgetLimit > 0 && e.Limit > 0:
		text.WriteString("; free some or raise the limit or the budget")
	case e.Refusal == nil && e.BudgetLimit > 0:
		text.WriteString("; free some or raise the budget")
	case e.Refusal == nil:
		text.WriteString("; free some or raise the limit")
	default:
		text.WriteString("; free some or ask for less")
	}
	return text.String() + e.holders
}
