package hostmap

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// mirrorSource pairs each chunk of GPU memory with as much pinned memory.
type mirrorSource struct {
	drv    driver.Device
	copies *core.Allocator // so that the device's statistics count them
}

func openMirror(dev *core.Device, cfg Config) (source, error) {
	copies, err := dev.NewAllocator(core.Config{Name: cfg.Name + " mirror", Kind: driver.Pinned, Strategy: core.Direct})
	return mirrorSource{dev.Driver(), copies}, err
}

func (mirrorSource) kind() driver.Kind { return driver.GPU }

func (s mirrorSource) close() error { return s.copies.Close() }

func (s mirrorSource) fill(c *chunk, size int) (err error) {
	if c.device, err = c.alloc(s.drv, driver.GPU, size); err != nil {
		return err
	}
	pinned, err := s.copies.Alloc(nil, size)
	if err != nil {
		return err
	}
	c.onRelease(func() error {
		_ = pinned.Free() // It fails only if closing the allocator has done it already.
		return nil
	})
	c.host, err = pinned.Addr()
	return err
}
