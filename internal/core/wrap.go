package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// Wrapping describes foreign memory.
type Wrapping struct {
	Kind      driver.Kind
	KindKnown bool
	ReadOnly  bool
	// Release is called once, when the last owner has freed the buffer and its work has finished.
	Release func()
}

func (d *Device) newWrapAllocator(kind driver.Kind) *Allocator {
	a := d.blankAllocator(Config{Name: "wrapped", Kind: kind, Strategy: Direct}, roleInternal)
	a.useDirect()
	d.register(a)
	return a
}

// Wrap makes an owner of memory that came from elsewhere. If it fails, w.Release is not called.
func (d *Device) Wrap(addr uintptr, size int, w Wrapping) (Buffer, error) {
	if err := d.Enter(); err != nil {
		return Buffer{}, err
	}
	defer d.Exit()
	kind, err := d.kindToWrap(addr, size, w)
	if err != nil {
		return Buffer{}, err
	}
	m := memory{addr: addr, size: size}
	if w.Release != nil {
		m.release = func() error { w.Release(); return nil }
	}
	b := d.wrapped[kind].shared.start(nil, m)
	if w.ReadOnly {
		b = b.AsReadOnly()
	}
	return b, nil
}

func (d *Device) kindToWrap(addr uintptr, size int, w Wrapping) (driver.Kind, error) {
	if err := CheckSize("the size", size); err != nil {
		return 0, err
	}
	switch {
	case addr == 0 && size > 0:
		return 0, errors.New("the address is nil")
	case addr+uintptr(size) < addr:
		return 0, errors.New("the address plus the size overflows")
	case w.KindKnown && w.Kind >= driver.KindCount:
		return 0, fmt.Errorf("%v is not a kind of memory", w.Kind)
	case w.KindKnown:
		return w.Kind, nil
	case addr == 0:
		return driver.Host, nil
	}
	kind, err := d.drv.KindOf(addr)
	if err != nil || size == 0 {
		return kind, err
	}
	end := addr + uintptr(size) - 1
	last, err := d.drv.KindOf(end)
	switch {
	case err != nil:
		return 0, err
	case last != kind:
		return 0, fmt.Errorf("it starts in %v memory and ends in %v memory; the size is too large", kind, last)
	case kind == driver.Host && (hostmem.Unmapped(addr) || hostmem.Unmapped(end)):
		// The driver calls every address that it does not know Host, and the first copy would crash.
		return 0, fmt.Errorf("the %d bytes at %#x are not all memory of this process; check the address and the size", size, addr)
	}
	return kind, nil
}
