package core

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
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

	exposed atomic.Bool // others have the handle, and may record it

	// queueing is held across a Record, and read-held across a Wait, so that last stays true of the driver's event. It
	// comes before every ranked lock but those of a Close.
	queueing sync.RWMutex

	mu     lockrank.Mutex[lockrank.Event]
	users  int // calls under way; the last one out of a closed event destroys it
	closed bool
	last   recording
}

// recording is what an event stands for.
type recording struct {
	number   uint64        // raised as each Record begins
	mark     timeline.Mark // with no ticket while a Record is under way, and no timeline before the first
	captured *capturePoint
	races    streamrace.Moment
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

// enter keeps the event and its device open until exit, and returns its latest Record.
func (e *Event) enter() (recording, error) {
	if e == nil || e.dev == nil {
		return recording{}, errNoEvent
	}
	if err := e.dev.Enter(); err != nil {
		return recording{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		e.dev.Exit()
		return recording{}, errEventClosed
	}
	e.users++
	return e.last, nil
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
	e.exposed.Store(true)
	return uintptr(e.handle)
}

// Record moves e to the present end of the stream.
func (s *Stream) Record(e *Event) error {
	if err := s.enterEvent(e); err != nil {
		return err
	}
	defer e.exit()
	if e.dev != s.dev {
		return OtherDeviceError("event", e.dev, s.dev)
	}
	e.queueing.Lock()
	defer e.queueing.Unlock()
	on, err := s.beginCall()
	if err != nil {
		return err
	}
	defer s.EndCall()

	e.mu.Lock()
	e.last.number++
	e.last.mark.Ticket = 0
	now := recording{number: e.last.number}
	e.mu.Unlock()
	if on != nil {
		now.captured, err = on.record(e.handle)
	} else {
		err = s.queueEvent(func(handle driver.Stream) error {
			now.mark = s.timeline.BeforeEvent()
			return s.dev.drv.Record(e.handle, handle)
		})
		now.races = s.races.Now()
	}
	if err == nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.last = now
	}
	return err
}

// Wait makes later work wait for e, which may be another GPU's.
func (s *Stream) Wait(e *Event) error {
	if err := s.enterEvent(e); err != nil {
		return err
	}
	defer e.exit()
	if !s.dev.SharesDriver(e.dev) {
		return OtherDeviceError("event", e.dev, s.dev)
	}
	e.queueing.RLock()
	defer e.queueing.RUnlock()
	last := e.last // It changes only under queueing.
	if last.captured != nil {
		return s.waitInCapture(e.handle, last.captured)
	}
	if err := s.BeginUncapturedCall("a wait for an event that was not recorded inside it"); err != nil {
		return err
	}
	defer s.EndCall()
	s.races.Follow(last.races)
	s.timeline.BeforeStall()
	err := s.queueEvent(func(handle driver.Stream) error { return s.dev.drv.Wait(handle, e.handle) })
	if err == nil && !e.exposed.Load() {
		s.timeline.NoteWait(last.mark)
	}
	return err
}

func (s *Stream) enterEvent(e *Event) error {
	if err := s.Check(); err != nil {
		return err
	}
	_, err := e.enter()
	return err
}

// queueEvent keeps events out of a capture that nobody has announced, where they would draw other streams in.
func (s *Stream) queueEvent(queue func(driver.Stream) error) error {
	if s.adopted {
		return s.timeline.QueueUncaptured(queue)
	}
	return s.timeline.Queue(queue)
}

// enterToAsk is enter for a question to the driver, which would spoil a capture that the event is part of.
func (e *Event) enterToAsk() (recording, error) {
	last, err := e.enter()
	if err != nil || last.captured == nil {
		return last, err
	}
	e.exit()
	if last.captured.graph.source.Load() == nil {
		return last, errCaptureEnded
	}
	return last, fmt.Errorf("%w, and an event that is recorded there only orders the graph's work; it is never done", ErrCapturing)
}

// noteDone passes on that the driver has found the event done, some time after last was read.
func (e *Event) noteDone(last recording) {
	last.races.Reached()
	e.mu.Lock()
	same := e.last.number == last.number
	e.mu.Unlock()
	if same && !e.exposed.Load() {
		last.mark.NoteReached()
	}
}

func (r *recording) fault() error {
	if r.mark.Timeline == nil {
		return nil
	}
	return r.mark.Timeline.Fault()
}

// Done does not wait.
func (e *Event) Done() (bool, error) {
	last, err := e.enterToAsk()
	if err != nil {
		return false, err
	}
	defer e.exit()
	done, err := e.dev.drv.EventDone(e.handle)
	if done && err == nil {
		e.noteDone(last)
		err = last.fault()
	}
	return done, err
}

// Sync waits for the event, then reports the fault of its stream.
func (e *Event) Sync(ctx context.Context) error {
	last, err := e.enterToAsk()
	if err != nil {
		return err
	}
	defer e.exit()
	if err := e.dev.drv.Await(ctx, e.handle); err != nil {
		return err
	}
	e.noteDone(last)
	return last.fault()
}

// Since is the time from start to e.
func (e *Event) Since(start *Event) (time.Duration, error) {
	for _, event := range [...]*Event{start, e} {
		last, err := event.enterToAsk()
		if err != nil {
			return 0, err
		}
		defer event.exit() //nolint:gocritic // Both must stay open for the call below.
		if err := event.checkTimed(last); err != nil {
			return 0, err
		}
	}
	if start.dev != e.dev {
		return 0, OtherDeviceError("start event", start.dev, e.dev)
	}
	return e.dev.drv.Elapsed(start.handle, e.handle)
}

func (e *Event) checkTimed(last recording) error {
	if !e.timing {
		return errors.New("an event keeps no time; make it with WithTiming")
	}
	if last.mark.Timeline == nil {
		return errors.New("an event has not been recorded")
	}
	done, err := e.dev.drv.EventDone(e.handle)
	if done && err == nil {
		e.noteDone(last)
	}
	if err == nil && !done {
		return fmt.Errorf("%w: an event is not done yet; Sync it first", ErrBusy)
	}
	return err
}
