package host

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
)

// Launch queues the kernel's twin. A memory fault in it loses the device.
func (d *Device) Launch(s driver.Stream, l *driver.Launch) error {
	if l.Twin == nil {
		return errors.New("launch: the kernel has no twin for the host device")
	}
	twin, args := l.Twin, l.Args.Clone()
	return d.submit(s, op{code: opRun, kernel: true, fn: func() { twin(args) }})
}
