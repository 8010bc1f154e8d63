package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

// Errors that callers tell apart with errors.Is.
var (
	ErrOutOfMemory = errors.New("out of memory")
	ErrDeviceLost  = errors.New("device lost")
	// ErrNoGPU means that the machine has no NVIDIA driver or no GPU, as opposed to one that is broken.
	ErrNoGPU = errors.New("no GPU")
)

// UnsupportedError says why a feature is missing and how to get it.
type UnsupportedError struct {
	Feature Feature
	Reason  string
	Fix     string
}

func (e *UnsupportedError) Error() string {
	return fmt.Sprintf("%s is not available: %s; %s", e.Feature, e.Reason, e.Fix)
}

func (e *UnsupportedError) Unwrap() error { return errors.ErrUnsupported }

// As lets errors.As find the root package's form of the error.
func (e *UnsupportedError) As(target any) bool {
	return UnsupportedAs != nil && UnsupportedAs(e, target)
}

// UnsupportedAs is set by the root package, whose types this one cannot import.
var UnsupportedAs func(e *UnsupportedError, target any) bool

// Latch keeps a device's first fatal error. Reading it is one load, so fast paths can afford it.
type Latch struct {
	first atomic.Pointer[error]

	setUp   sync.Once
	tripped context.Context
	trip    context.CancelFunc
}

func (l *Latch) signal() context.Context {
	l.setUp.Do(func() { l.tripped, l.trip = context.WithCancel(context.Background()) })
	return l.tripped
}

// Done is closed once Err is not nil. It is for waits that make no driver call.
func (l *Latch) Done() <-chan struct{} { return l.signal().Done() }

// OnTrip calls fn with Err, on a goroutine of its own, once that is not nil. stop does not wait for a call that has begun.
func (l *Latch) OnTrip(fn func(error)) (stop func() bool) {
	return context.AfterFunc(l.signal(), func() { fn(l.Err()) })
}

// Trip records cause, unless an earlier one is there, and returns the latched error. It wraps ErrDeviceLost.
func (l *Latch) Trip(cause error) error {
	err := fmt.Errorf("%w: %w; the process must restart to use it again", ErrDeviceLost, cause)
	l.first.CompareAndSwap(nil, &err)
	l.signal()
	l.trip()
	return l.Err()
}

// Err is nil while the device is healthy.
func (l *Latch) Err() error {
	if err := l.first.Load(); err != nil {
		return *err
	}
	return nil
}
