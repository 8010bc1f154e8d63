package engine

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// OnStream calls queue with the stream behind a handle, and tells it whether the engine is capturing that stream. It makes no
// call that would break a capture.
func (d *Device) OnStream(handle uintptr, queue func(s *core.Stream, capturing bool) error) error {
	handle = canonical(handle)
	s, l, err := d.stream(handle)
	if errors.Is(err, core.ErrCapturing) {
		// A loan cannot be identified during its capture. Nor need it be remembered, since none of this work runs now.
		if s, err = d.core.AdoptEngineStream(handle); err != nil {
			return fmt.Errorf("stream %#x: %w", handle, err)
		}
		return errors.Join(queue(s, true), closeUnused(s))
	}
	if err != nil {
		return err
	}
	defer l.release()
	capturing := false
	if handle != 0 { // The default stream cannot be captured.
		err = d.core.Call(func(drv driver.Device) (err error) {
			capturing, err = drv.Capturing(driver.Stream(handle))
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("stream %#x: %w", handle, err)
	}
	return queue(s, capturing)
}
