package gpumem

import (
	"context"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Event is a point in a stream, set by [Stream.Record]. It can be recorded again and again. One that was never
// recorded is done.
//
// One that was last recorded inside a capture serves only for [Stream.Wait] during that capture. Done, Sync and Since
// fail until it is recorded again outside.
type Event core.Event

func (e *Event) core() *core.Event { return (*core.Event)(e) }

// EventOption is a setting of [Device.NewEvent].
type EventOption func(*eventSettings)

type eventSettings struct{ timing bool }

// WithTiming makes an event keep the time at which it is reached, for [Event.Since]. It is slower to record.
func WithTiming() EventOption { return func(s *eventSettings) { s.timing = true } }

// NewEvent makes an event.
func (d *Device) NewEvent(opts ...EventOption) (*Event, error) {
	e, err := d.core().NewEvent(callargs.Apply(eventSettings{}, opts).timing)
	return (*Event)(e), fail("new event", err)
}

// Handle is the CUevent, which is also a cudaEvent_t, for other CUDA libraries. It is valid until Close. Since they
// may record it, pools no longer learn from this event which memory has been finished with.
func (e *Event) Handle() uintptr { return e.core().Handle() }

// Done reports whether the work before the event has finished.
func (e *Event) Done() (bool, error) {
	done, err := e.core().Done()
	return done, fail("query event", err)
}

// Sync waits until the event is done.
func (e *Event) Sync(ctx context.Context) error {
	if err := callargs.CheckContext(ctx); err != nil {
		return fail("sync event", err)
	}
	return fail("sync event", e.core().Sync(ctx))
}

// Since is the time on the device from start to e. Both must have been made [WithTiming] and recorded. Until both are
// done it fails with [ErrBusy].
func (e *Event) Since(start *Event) (time.Duration, error) {
	elapsed, err := e.core().Since(start.core())
	return elapsed, fail("time events", err)
}

// Close releases the event. Streams and goroutines that are waiting for it go on waiting. Closing again does nothing.
func (e *Event) Close() error {
	e.core().Close()
	return nil
}
