package cuda

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

var errCapturing = errors.New("the stream is capturing a graph; end the capture first")

// NewStream implements driver.Streams.
func (d *Device) NewStream(priority int) (driver.Stream, error) {
	var s uintptr
	err := driver.PreferablyApartFromJointLaunches(func() (err error) {
		s, err = fetch(d, func(c cu.Caller, s *uintptr) cu.Status {
			return c.StreamCreateWithPriority(s, cu.STREAM_NON_BLOCKING, int32(max(math.MinInt16, min(priority, math.MaxInt16))))
		})
		return err
	})
	return driver.Stream(s), err
}

// DestroyStream implements driver.Streams.
func (d *Device) DestroyStream(s driver.Stream) error {
	return d.release(func(c cu.Caller) cu.Status { return c.StreamDestroy(uintptr(s)) })
}

// AdoptStream implements driver.Streams.
func (d *Device) AdoptStream(s driver.Stream) (int, error) {
	if s == cu.STREAM_PER_THREAD {
		return 0, errors.New("the per-thread default stream changes as a goroutine moves between threads; pass an explicit stream")
	}
	// The driver would follow a wild handle and crash.
	if s > cu.STREAM_LEGACY && hostmem.Unmapped(uintptr(s)) {
		return 0, fmt.Errorf("%#x is not a stream of this process; pass a CUstream or cudaStream_t", uintptr(s))
	}
	context, err := fetch(d, func(c cu.Caller, context *uintptr) cu.Status { return c.StreamGetCtx(uintptr(s), context) })
	if err != nil {
		return 0, err
	}
	if context != d.context {
		return 0, fmt.Errorf("stream %#x belongs to another device or context; create it in the primary context of %s",
			uintptr(s), d.info.Name())
	}
	priority, err := fetch(d, func(c cu.Caller, priority *int32) cu.Status {
		if capturing, status := isCapturing(c, s); capturing || !status.OK() {
			return status // CUDA does not list the question among those that a capture survives.
		}
		return c.StreamGetPriority(uintptr(s), priority)
	})
	return int(priority), err
}

// ForgetStream implements driver.Streams. The device keeps nothing under a stream's handle, so nothing is undone.
func (d *Device) ForgetStream(driver.Stream) error { return nil }

// StreamIdle implements driver.Streams.
func (d *Device) StreamIdle(s driver.Stream) (idle bool, err error) {
	err = d.outsideCapture(s, func(c cu.Caller) (status cu.Status) {
		idle, status = finished(c.StreamQuery(uintptr(s)))
		return status
	})
	d.runs.syncRaceDetector()
	return idle, err
}

// Capturing implements driver.Streams.
func (d *Device) Capturing(s driver.Stream) (capturing bool, err error) {
	err = d.submit(func(c cu.Caller) (status cu.Status) {
		capturing, status = isCapturing(c, s)
		return status
	})
	return capturing, err
}

// StreamID implements driver.Streams.
func (d *Device) StreamID(s driver.Stream) (id uint64, err error) {
	err = d.outsideCapture(s, func(c cu.Caller) cu.Status {
		out := ffi.New[uint64](c.Frame)
		status := c.StreamGetId(uintptr(s), out)
		id = *out
		return status
	})
	return id, err
}

// Synchronize implements driver.Streams. It queues nothing and blocks no launch, so a pause need not wait for it.
func (d *Device) Synchronize() error {
	defer d.runs.syncRaceDetector()
	if err := d.latch.Err(); err != nil {
		return err
	}
	return d.check(d.inContextUnpaused(func(c cu.Caller) cu.Status { return relaxed(c, cu.Caller.CtxSynchronize) }))
}

func isCapturing(c cu.Caller, s driver.Stream) (bool, cu.Status) {
	state := ffi.New[int32](c.Frame)
	status := c.StreamIsCapturing(uintptr(s), state)
	return status.OK() && *state != cu.STREAM_CAPTURE_STATUS_NONE, status
}

// outsideCapture is manage for calls that would invalidate a capture of s itself.
func (d *Device) outsideCapture(s driver.Stream, fn calls) error {
	var capturing bool
	err := d.manage(func(c cu.Caller) (status cu.Status) {
		if capturing, status = isCapturing(c, s); capturing || !status.OK() {
			return status
		}
		return fn(c)
	})
	if capturing {
		return errCapturing
	}
	return err
}
