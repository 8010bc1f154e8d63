package hostmap

import (
	"errors"

	"github.com/gpumem/gpumem/hostmap/internal/gdr"
	"github.com/gpumem/gpumem/internal/driver"
)

// source is a path's supply of chunks.
type source interface {
	// kind is what the device's side is to the driver.
	kind() driver.Kind
	// fill gives c at least size bytes. It notes how to undo each step, whether or not a later one fails.
	fill(c *chunk, size int) error
	close() error
}

// chunk is one piece of memory, which the pool divides into blocks.
type chunk struct {
	device, host uintptr
	mapping      *gdr.Mapping // nil unless the path is GDRCopy
	undo         []func() error
}

func (c *chunk) onRelease(step func() error) { c.undo = append(c.undo, step) }

// release runs the undo steps, last first. After an error, calling it again resumes at the step that failed.
func (c *chunk) release() error {
	for last := len(c.undo) - 1; last >= 0; last-- {
		if err := c.undo[last](); err != nil && !errors.Is(err, driver.ErrDeviceLost) {
			return err
		}
		c.undo = c.undo[:last]
	}
	return nil
}

// alloc allocates from the driver until c is released.
func (c *chunk) alloc(drv driver.Device, kind driver.Kind, size int) (uintptr, error) {
	addr, err := drv.Alloc(kind, size)
	if err == nil {
		c.onRelease(func() error { return drv.Free(kind, addr, size) })
	}
	return addr, err
}

func (c *chunk) write(dst uintptr, src []byte) error {
	if c.mapping != nil {
		return c.mapping.Write(dst, src)
	}
	copy(driver.Bytes(dst, len(src)), src)
	return nil
}

func (c *chunk) read(dst []byte, src uintptr) error {
	if c.mapping != nil {
		return c.mapping.Read(dst, src)
	}
	copy(dst, driver.Bytes(src, len(dst)))
	return nil
}
