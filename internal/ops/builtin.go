package ops

import (
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
)

// launches keeps a launch from making garbage: what goes through an interface cannot stay on the stack.
var launches = sync.Pool{New: func() any { return new(driver.Launch) }}

// LoadBuiltin loads some of the library's kernels ahead of their first use, which may wait for all work on the
// device. A feature whose streams wait for the CPU or for other ranks calls it at set-up.
func LoadBuiltin(d *core.Device, list ...*kernels.Kernel) error {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	for _, k := range list {
		if _, err := stateOf(d).code.builtin.Load(k); err != nil {
			return err
		}
	}
	return nil
}

// LaunchBuiltin queues one of the library's kernels, or on the host device its twin in Go. The caller has acquired the buffers that it touches.
func LaunchBuiltin(s *core.Stream, k *kernels.Kernel, shape driver.Shape, args ...uint64) error {
	if err := s.Enter(); err != nil {
		return err
	}
	defer s.Device().Exit()
	l := launches.Get().(*driver.Launch)
	defer launches.Put(l)
	if err := stateOf(s.Device()).code.builtin.Prepare(l, k, shape, args...); err != nil {
		return err
	}
	return launch(s, l)
}

func launch(s *core.Stream, l *driver.Launch) error {
	return s.Timeline().Queue(func(handle driver.Stream) error { return s.Device().Driver().Launch(handle, l) })
}
