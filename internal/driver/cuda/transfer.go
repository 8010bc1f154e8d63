package cuda

import (
	"runtime"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
)

// CopyUnlessCapturing is Capturing and then Copy, in the fewest calls: a small copy takes so little time that each
// one shows.
func (d *Device) CopyUnlessCapturing(s driver.Stream, dst, src uintptr, size int) (capturing bool, err error) {
	err = d.onStream(s, func(c cu.Caller) (status cu.Status) {
		if capturing, status = isCapturing(c, s); capturing || !status.OK() {
			return status
		}
		return d.copy(c, s, dst, src, size)
	})
	return capturing, err
}

// IdleWithinBurst is StreamIdle, tried once or for a burst, as tightly as the driver's own wait does.
func (d *Device) IdleWithinBurst(s driver.Stream, once bool) (idle, capturing bool, err error) {
	ask := func(c cu.Caller) (status cu.Status) {
		capturing, status = isCapturing(c, s)
		for tries := burst; tries > 0 && !capturing && !idle && status.OK(); tries-- {
			idle, status = finished(c.StreamQuery(uintptr(s)))
			if once {
				break
			}
		}
		return status
	}
	runtime.LockOSThread() // The capture mode is the thread's.
	err = d.onStream(s, func(c cu.Caller) cu.Status { return relaxed(c, ask) })
	runtime.UnlockOSThread()
	d.runs.syncRaceDetector()
	return idle, capturing, err
}

// onStream is submit for calls that can be repeated and that take their context from an explicit stream. They work on
// a thread with no context and at worst fail with another one, so the context is made current only after a failure.
// That goes for a fatal error too, which may be the other context's.
func (d *Device) onStream(s driver.Stream, fn calls) error {
	if !s.IsDefault() && d.latch.Err() == nil {
		call, c := driver.BeginCall(), d.api.Caller()
		status := fn(c)
		c.Release()
		call.End()
		if status.OK() {
			return nil
		}
	}
	return d.submit(fn)
}
