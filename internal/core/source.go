package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

func (a *Allocator) source() pool.Source {
	if a.cfg.Resource != nil {
		return resourceSource{a.dev.drv, a.cfg.Resource}
	}
	return driverSource{a.dev.drv, a.cfg.Kind}
}

type driverSource struct {
	drv  driver.Device
	kind driver.Kind
}

func (s driverSource) Round(size int) int {
	return bytesize.RoundUp(size, s.drv.Granularity(s.kind, size))
}

func (s driverSource) Alloc(size int) (uintptr, func() error, error) {
	addr, err := s.drv.Alloc(s.kind, size)
	return addr, func() error { return s.drv.Free(s.kind, addr, size) }, err
}

// resourceSource calls a user's code with the device current, and checks what it returns.
type resourceSource struct {
	drv      driver.Device
	resource Resource
}

func (resourceSource) Round(size int) int { return pool.Round(size) }

func (s resourceSource) Alloc(size int) (addr uintptr, release func() error, err error) {
	var free func() error
	err = s.drv.Do(func() (err error) {
		addr, free, err = s.resource(size)
		return err
	})
	release = func() error { return s.release(free) }
	if err == nil && (addr == 0 || addr%tlsf.Unit != 0) {
		err = errors.Join(fmt.Errorf("it returned the address %#x, which is nil or not a multiple of %d", addr, tlsf.Unit), release())
	}
	if err != nil {
		return 0, nil, fmt.Errorf("the resource failed: %w", err)
	}
	return addr, release, nil
}

// release calls free even on a lost device, where Do would not.
func (s resourceSource) release(free func() error) error {
	called := false
	err := s.drv.Do(func() error {
		called = true
		return free()
	})
	if !called && errors.Is(err, driver.ErrDeviceLost) {
		return free()
	}
	return err
}
