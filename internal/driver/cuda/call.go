package cuda

import (
	"fmt"
	"runtime"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// calls is a few driver calls that run on one thread. It returns the status of the first that fails.
type calls func(c cu.Caller) cu.Status

// submit makes calls that only queue work or read a stream's state, which do not disturb a graph capture.
func (d *Device) submit(fn calls) error {
	if err := d.latch.Err(); err != nil {
		return err
	}
	return d.check(d.inContext(fn))
}

// manage makes calls that allocate, map or query.
func (d *Device) manage(fn calls) error {
	if err := d.latch.Err(); err != nil {
		return err
	}
	return d.release(fn)
}

// release is manage for calls that give something back, which are worth trying on a lost device too.
func (d *Device) release(fn calls) error {
	return d.check(d.inContext(func(c cu.Caller) cu.Status { return relaxed(c, fn) }))
}

// releaseWaiting is release for calls that may wait for all the work on the device.
func (d *Device) releaseWaiting(fn calls) error {
	return driver.ApartFromJointLaunches(func() error { return d.release(fn) })
}

// manageWaiting is the same for manage.
func (d *Device) manageWaiting(fn calls) error {
	return driver.ApartFromJointLaunches(func() error { return d.manage(fn) })
}

// manageFor is manage for calls that belong to an optional feature.
func (d *Device) manageFor(feature driver.Feature, fn calls) error {
	if err := d.lacks[feature]; err != nil {
		return err
	}
	return d.manage(fn)
}

// inContext runs fn with the device's context current, outside any other goroutine's pause.
func (d *Device) inContext(fn calls) cu.Status {
	call := driver.BeginCall()
	status := d.inContextUnpaused(fn)
	call.End()
	return status
}

// inContextUnpaused pushes and pops the context, which are the fewest calls that leave the thread as it was.
func (d *Device) inContextUnpaused(fn calls) cu.Status {
	runtime.LockOSThread()
	c := d.api.Caller()
	status := c.CtxPushCurrent(d.context)
	if status.OK() {
		status = fn(c)
		d.logCleanup(c.CtxPopCurrent(ffi.New[uintptr](c.Frame)))
	}
	c.Release()
	runtime.UnlockOSThread()
	return status
}

// relaxed exempts fn from a graph capture in global mode, which would otherwise fail the calls and be invalidated
// by them, whichever thread it runs on.
func relaxed(c cu.Caller, fn calls) cu.Status {
	mode := ffi.Put[int32](c.Frame, cu.STREAM_CAPTURE_MODE_RELAXED)
	status := c.ThreadExchangeStreamCaptureMode(mode)
	if status.OK() {
		status = fn(c)
		c.ThreadExchangeStreamCaptureMode(mode) // It cannot fail: it restores the mode that it just returned.
	}
	return status
}

// logCleanup logs the failure of a clean-up call, which must not hide the result of the work before it.
func (d *Device) logCleanup(status cu.Status) {
	if err := d.check(status); err != nil {
		d.log.Warn("clean-up failed", "device", d.info.Name(), "error", err)
	}
}

// check turns a status into an error, and latches a fatal one.
func (d *Device) check(status cu.Status) error {
	switch {
	case status.OK():
		return nil
	case status.Result == cu.ERROR_OUT_OF_MEMORY:
		return fmt.Errorf("%w: %w", driver.ErrOutOfMemory, status.Err())
	case sticky(status.Result):
		if d.latch.Err() == nil {
			d.log.Error("device lost", "device", d.info.Name(), "error", status.Err())
		}
		return d.latch.Trip(status.Err())
	}
	return status.Err()
}

// sticky reports whether a result means that the context can do no more work.
func sticky(result cu.Result) bool {
	switch result {
	case cu.ERROR_ECC_UNCORRECTABLE, cu.ERROR_CONTAINED, cu.ERROR_ILLEGAL_ADDRESS, cu.ERROR_LAUNCH_TIMEOUT,
		cu.ERROR_ASSERT, cu.ERROR_HARDWARE_STACK_ERROR, cu.ERROR_ILLEGAL_INSTRUCTION, cu.ERROR_MISALIGNED_ADDRESS,
		cu.ERROR_INVALID_ADDRESS_SPACE, cu.ERROR_INVALID_PC, cu.ERROR_LAUNCH_FAILED, cu.ERROR_TENSOR_MEMORY_LEAK,
		cu.ERROR_MPS_CLIENT_TERMINATED, cu.ERROR_EXTERNAL_DEVICE, cu.ERROR_NVLINK_UNCORRECTABLE:
		return true
	default:
		return false
	}
}

// fetch is manage for a call with one out-parameter, which it returns.
func fetch[T any](d *Device, fn func(c cu.Caller, out *T) cu.Status) (value T, err error) {
	err = d.manage(func(c cu.Caller) cu.Status {
		out := ffi.New[T](c.Frame)
		status := fn(c, out)
		if status.OK() {
			value = *out
		}
		return status
	})
	return value, err
}

// fetchFor is fetch for a call that belongs to an optional feature.
func fetchFor[T any](d *Device, feature driver.Feature, fn func(c cu.Caller, out *T) cu.Status) (value T, err error) {
	if err := d.lacks[feature]; err != nil {
		return value, err
	}
	return fetch(d, fn)
}

// finished turns a query's "not ready", which is no failure, into false.
func finished(query cu.Status) (bool, cu.Status) {
	if query.Result == cu.ERROR_NOT_READY {
		return false, cu.Status{}
	}
	return query.OK(), query
}
