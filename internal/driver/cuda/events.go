package cuda

import (
	"context"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
)

// NewEvent implements driver.Events.
func (d *Device) NewEvent(timing bool) (driver.Event, error) {
	var flags uint32 = cu.EVENT_DISABLE_TIMING
	if timing {
		flags = cu.EVENT_DEFAULT
	}
	e, err := fetch(d, func(c cu.Caller, e *uintptr) cu.Status { return c.EventCreate(e, flags) })
	return driver.Event(e), err
}

// DestroyEvent implements driver.Events.
func (d *Device) DestroyEvent(e driver.Event) error {
	return d.release(func(c cu.Caller) cu.Status { return c.EventDestroy(uintptr(e)) })
}

// Record implements driver.Events.
func (d *Device) Record(e driver.Event, s driver.Stream) error {
	return d.submit(func(c cu.Caller) cu.Status { return c.EventRecord(uintptr(e), uintptr(s)) })
}

// Wait implements driver.Events.
func (d *Device) Wait(s driver.Stream, e driver.Event) error {
	return d.submit(func(c cu.Caller) cu.Status { return c.StreamWaitEvent(uintptr(s), uintptr(e), 0) })
}

// EventDone implements driver.Events.
func (d *Device) EventDone(e driver.Event) (bool, error) {
	done, err := d.queryEvent(e, 1)
	d.runs.syncRaceDetector()
	return done, err
}

// Await implements driver.Events.
func (d *Device) Await(ctx context.Context, e driver.Event) error {
	err := d.events.wait(ctx, e)
	d.runs.syncRaceDetector()
	return err
}

// queryEvent sets the thread up once for all its tries, so that a spin is as tight as the driver's own.
func (d *Device) queryEvent(e driver.Event, tries int) (done bool, err error) {
	err = d.manage(func(c cu.Caller) (status cu.Status) {
		for ; tries > 0 && !done && status.OK(); tries-- {
			done, status = finished(c.EventQuery(uintptr(e)))
		}
		return status
	})
	return done, err
}

// Elapsed implements driver.Events.
func (d *Device) Elapsed(start, end driver.Event) (time.Duration, error) {
	ms, err := fetch(d, func(c cu.Caller, ms *float32) cu.Status {
		return c.EventElapsedTime(ms, uintptr(start), uintptr(end))
	})
	return time.Duration(float64(ms) * float64(time.Millisecond)), err
}
