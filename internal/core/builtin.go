package core

import (
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
)

// launches keeps a launch from making garbage: what goes through an interface cannot stay on the stack.
var launches = sync.Pool{New: func() any { return new(driver.Launch) }}

// LoadBuiltin loads some of the library's kernels ahead of their first use, which may wait for all work on the
// device. A feature whose streams wait for the CPU or for other ranks calls it at set-up.
func (d *Device) LoadBuiltin(list ...*kernels.Kernel) error {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	for _, k := range list {
		if _, err := d.code.builtin.Load(k); err != nil {
			return err
		}
	}
	return nil
}

// LaunchBuiltin queues one of the library's kernels, or its twin. The caller has pinned the memory that it touches.
func (s *Stream) LaunchBuiltin(k *kernels.Kernel, shape driver.Shape, args ...uint64) error {
	if err := s.Enter(); err != nil {
		return err
	}
	defer s.dev.Exit()
	l := launches.Get().(*driver.Launch)
	defer launches.Put(l)
	if err := s.dev.code.builtin.Prepare(l, k, shape, args...); err != nil {
		return err
	}
	return s.launch(l)
}

// Enter is Check and the device's Enter.
func (s *Stream) Enter() error {
	if err := s.Check(); err != nil {
		return err
	}
	return s.dev.Enter()
}

func (s *Stream) launch(l *driver.Launch) error {
	return s.timeline.Queue(func(handle driver.Stream) error { return s.dev.drv.Launch(handle, l) })
}
