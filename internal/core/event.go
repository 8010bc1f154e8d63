package core

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Event is a point in a stream that can be recorded again and again.
type Event struct {
	_ [0]func() // The root's type must not promise to be comparable.

	dev    *Device
	handle driver.Event
	timing bool

	mu         lockrank.Mutex[lockrank.Event]
	users      int // calls under way; the last one out of a closed event destroys it
	closed     bool
	recorded   *timeline.Timeline
	raceMoment streamrace.Moment
}

// NewEvent makes an event that reads as done.
func (d *Device) NewEvent(timing bool) (*Event, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	handle, err := d.drv.NewEvent(timing)
	if err != nil {
		return nil, err
	}
	e := &Event{dev: d, handle: handle, timing: timing}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events[e] = struct{}{}
	return e, nil
}

// enter keeps the event and its device open until exit, and returns the stream of its latest Record.
func (e *Event) enter() (*timeline.Timeline, error) {
	if e == nil || e.dev == nil {
		return nil, errNoEvent
	}
	if err := e.dev.Enter(); err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		e.dev.Exit()
		return nil, errEventClosed
	}
	e.users++
	return e.recorded, nil
}

func (e *Event) exit() {
	e.mu.Lock()
	if e.users--; e.closed && e.users == 0 {
		e.destroy()
	}
	e.mu.Unlock()
	e.dev.Exit()
}

// destroy needs e.mu.
func (e *Event) destroy() {
	d := e.dev
	d.releases.Do(func() error { return d.drv.DestroyEvent(e.handle) })
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.events, e)
}

// Close lets waits that have begun finish.
func (e *Event) Close() {
	if e == nil || e.dev == nil {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed && e.users == 0 {
		e.destroy()
	}
	e.closed = true
}

// Handle is 0 for an event that is nil.
func (e *Event) Handle() uintptr {
	if e == nil {
		return 0
	}
	return uintptr(e.handle)
}

// Record moves e to the present end of the stream.
func (s *Stream) Record(e *Event) error {
	return s.withEvent(e, func(handle driver.Stream) error {
		if e.dev != s.dev {
			return OtherDeviceError("event", e.dev, s.dev)
		}
		if err := s.dev.drv.Record(e.handle, handle); err != nil {
			return err
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		e.recorded, e.raceMoment = s.timeline, s.races.Now()
		return nil
	})
}

// Wait makes later work wait for e, which may be another GPU's.
func (s *Stream) Wait(e *Event) error {
	return s.withEvent(e, func(handle driver.Stream) error {
		if !s.dev.SharesDriver(e.dev) {
			return OtherDeviceError("event", e.dev, s.dev)
		}
		s.races.Follow(e.moment())
		return s.dev.drv.Wait(handle, e.handle)
	})
}

func (s *Stream) withEvent(e *Event, queue func(driver.Stream) error) error {
	if err := s.Check(); err != nil {
		return err
	}
	if _, err := e.enter(); err != nil {
		return err
	}
	defer e.exit()
	// A captured event would draw other streams into the graph, and a query of it would invalidate the capture.
	if err := s.beginUncapturedCall("an event"); err != nil {
		return err
	}
	defer s.EndCall()
	if s.adopted {
		return s.timeline.QueueUncaptured(queue)
	}
	return s.timeline.Queue(queue)
}

// Done does not wait.
func (e *Event) Done() (bool, error) {
	line, err := e.enter()
	if err != nil {
		return false, err
	}
	defer e.exit()
	awaited := e.moment()
	done, err := e.dev.drv.EventDone(e.handle)
	if done && line != nil {
		awaited.Reached()
		err = line.Fault()
	}
	return done, err
}

// Sync waits for the event, then reports the fault of its stream.
func (e *Event) Sync(ctx context.Context) error {
	line, err := e.enter()
	if err != nil {
		return err
	}
	defer e.exit()
	awaited := e.moment()
	if err := e.dev.drv.Await(ctx, e.handle); err != nil || line == nil {
		return err
	}
	awaited.Reached()
	return line.Fault()
}

// Since is the time from start to e.
func (e *Event) Since(start *Event) (time.Duration, error) {
	for _, event := range [...]*Event{start, e} {
		line, err := event.enter()
		if err != nil {
			return 0, err
		}
		defer event.exit() //nolint:gocritic // Both must stay open for the call below.
		if err := event.checkTimed(line); err != nil {
			return 0, err
		}
	}
	if start.dev != e.dev {
		return 0, OtherDeviceError("start event", start.dev, e.dev)
	}
	return e.dev.drv.Elapsed(start.handle, e.handle)
}

func (e *Event) checkTimed(recorded *timeline.Timeline) error {
	if !e.timing {
		return errors.New("an event keeps no time; make it with WithTiming")
	}
	if recorded == nil {
		return errors.New("an event has not been recorded")
	}
	awaited := e.moment()
	done, err := e.dev.drv.EventDone(e.handle)
	if done {
		awaited.Reached()
	}
	if err == nil && !done {
		return fmt.Errorf("%w: an event is not done yet; Sync it first", ErrBusy)
	}
	return err
}
