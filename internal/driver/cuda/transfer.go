package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
)

// CopyUnlessCapturing is Capturing and then Copy, with the context made current only once: a small copy takes so
// little time that each call shows.
func (d *Device) CopyUnlessCapturing(s driver.Stream, dst, src uintptr, size int) (capturing bool, err error) {
	err = d.submit(func(c cu.Caller) (status cu.Status) {
		if capturing, status = isCapturing(c, s); capturing || !status.OK() {
			return status
		}
		return d.copy(c, s, dst, src, size)
	})
	return capturing, err
}

// IdleWithinBurst is StreamIdle, tried for a burst as tightly as the driver's own wait does.
func (d *Device) IdleWithinBurst(s driver.Stream) (idle, capturing bool, err error) {
	err = d.manage(func(c cu.Caller) (status cu.Status) {
		capturing, status = isCapturing(c, s)
		for tries := burst; tries > 0 && !capturing && !idle && status.OK(); tries-- {
			idle, status = finished(c.StreamQuery(uintptr(s)))
		}
		return status
	})
	d.runs.observe()
	return idle, capturing, err
}
