package engine

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
)

// OnStream calls queue with the stream behind a handle, which the engine may be capturing. It makes no call that would break that.
func (d *Device) OnStream(handle uintptr, queue func(*core.Stream) error) error {
	handle = canonical(handle)
	s, l, err := d.stream(handle)
	if errors.Is(err, core.ErrCapturing) {
		// A loan cannot be identified during its capture. Nor need it be remembered, since none of this work runs now.
		if s, err = d.core.AdoptEngineStream(handle); err != nil {
			return fmt.Errorf("stream %#x: %w", handle, err)
		}
		return errors.Join(queue(s), closeUnused(s))
	}
	if err != nil {
		return err
	}
	defer l.release()
	return queue(s)
}
