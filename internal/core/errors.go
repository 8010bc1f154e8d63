package core

import (
	"errors"
	"fmt"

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
