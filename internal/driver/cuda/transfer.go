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
