package host

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

// latchPollInterval is how soon waiters learn that someone else has tripped the latch, which tells nobody.
const latchPollInterval = 10 * time.Millisecond

type event struct {
	timing   bool
	latest   *mark  // nil until recorded, and while captured
	captured *point // the latest Record, if that was in a capture
	waiters  int
}

func (e *event) done() bool { return e.latest == nil || isClosed(e.latest.reached) }

// mark is one Record of an event.
type mark struct {
	reached chan struct{}
	at      time.Time
}

func (m *mark) reach() {
	m.at = time.Now()
	close(m.reached)
}

// markEnd returns a mark that is reached once the work now queued on s has run.
func (d *Device) markEnd(s *stream) *mark {
	m := &mark{reached: make(chan struct{})}
	d.enqueue(s, op{code: opRecord, mark: m})
	return m
}

// follow holds s back until m, which may be nil, is reached.
func (d *Device) follow(s *stream, m *mark) {
	if m != nil && !isClosed(m.reached) {
		d.enqueue(s, op{code: opWait, mark: m})
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (d *Device) liveEvent(handle driver.Event) (*event, error) {
	if err := d.usable(); err != nil {
		return nil, err
	}
	return lookup(d.events, "event", handle)
}

// uncapturedEvent finds an event that the CPU may ask about.
func (d *Device) uncapturedEvent(handle driver.Event) (*event, error) {
	e, err := d.liveEvent(handle)
	if err == nil && e.captured != nil {
		return nil, e.captured.capture.spoil(errCapturedEvent)
	}
	return e, err
}

// NewEvent makes an event. Its handle is never reused, so a stale one always shows.
func (d *Device) NewEvent(timing bool) (driver.Event, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usable(); err != nil {
		return 0, err
	}
	handle := driver.Event(d.newHandle())
	d.events[handle] = &event{timing: timing}
	return handle, nil
}

// DestroyEvent ends the handle.
func (d *Device) DestroyEvent(handle driver.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, err := lookup(d.events, "event", handle)
	if err != nil {
		return err
	}
	if e.waiters > 0 {
		return fmt.Errorf("destroy event %#x: an Await of it is still running", handle)
	}
	delete(d.events, handle)
	return nil
}

func (d *Device) eventAndStream(eh driver.Event, sh driver.Stream) (*event, *stream, error) {
	e, err := d.liveEvent(eh)
	if err != nil {
		return nil, nil, err
	}
	s, err := d.usableStream(sh)
	return e, s, err
}

// Record moves the event to the end of the stream.
func (d *Device) Record(eh driver.Event, sh driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, s, err := d.eventAndStream(eh, sh)
	if err != nil {
		return err
	}
	if s.branch != nil {
		return s.branch.record(e)
	}
	e.latest, e.captured = d.markEnd(s), nil
	return nil
}

// Wait holds the stream back until the event's latest Record is reached.
func (d *Device) Wait(sh driver.Stream, eh driver.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, s, err := d.eventAndStream(eh, sh)
	if err != nil {
		return err
	}
	if s.branch != nil || e.captured != nil {
		return d.waitInCapture(s, e.captured)
	}
	d.follow(s, e.latest)
	return nil
}

// EventDone reports whether the latest Record has been reached.
func (d *Device) EventDone(handle driver.Event) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, err := d.uncapturedEvent(handle)
	return err == nil && e.done(), err
}

// Await blocks until the event is done, the device is lost or ctx ends.
func (d *Device) Await(ctx context.Context, handle driver.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, err := d.uncapturedEvent(handle)
	if err != nil || e.done() {
		return err
	}
	e.waiters++
	defer func() { e.waiters-- }()
	return d.waitUnlocked(ctx, e.latest.reached)
}

// Elapsed is the time between two Records.
func (d *Device) Elapsed(start, end driver.Event) (time.Duration, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var times [2]time.Time
	for i, handle := range [...]driver.Event{start, end} {
		e, err := d.uncapturedEvent(handle)
		switch {
		case err != nil:
			return 0, err
		case !e.timing:
			return 0, errors.New("elapsed time: an event was made without timing")
		case e.latest == nil || !e.done():
			return 0, errors.New("elapsed time: an event is not recorded, or not done yet")
		}
		times[i] = e.latest.at
	}
	return times[1].Sub(times[0]), nil
}

// waitUnlocked releases d.mu until done is closed, the device is lost or ctx ends.
func (d *Device) waitUnlocked(ctx context.Context, done <-chan struct{}) (err error) {
	d.waiters++
	if d.latchPoll == nil {
		d.pollLatch()
	}
	d.mu.Unlock()
	select {
	case <-done:
	case <-d.lost:
	case <-ctx.Done():
		err = ctx.Err()
	}
	d.mu.Lock()
	d.waiters--
	if lost := d.latch.Err(); lost != nil {
		return lost
	}
	return err
}

func (d *Device) pollLatch() {
	d.latchPoll = nil
	if d.latch.Err() != nil {
		d.wakeAll()
	} else if d.waiters > 0 {
		d.latchPoll = time.AfterFunc(latchPollInterval, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.pollLatch()
		})
	}
}

func (d *Device) trip(cause error) {
	_ = d.latch.Trip(cause) // callers read it from the latch
	d.wakeAll()
}

func (d *Device) wakeAll() {
	if !isClosed(d.lost) {
		close(d.lost)
	}
}
