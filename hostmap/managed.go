package hostmap

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// managedSource is managed memory that prefers to stay on the GPU.
type managedSource struct{ drv driver.Device }

func openManaged(dev *core.Device, _ Config) (source, error) {
	return managedSource{dev.Driver()}, dev.Driver().Supports(driver.FeatureManagedMemory)
}

func (managedSource) kind() driver.Kind { return driver.Managed }

func (managedSource) close() error { return nil }

func (s managedSource) fill(c *chunk, size int) (err error) {
	if c.device, err = c.alloc(s.drv, driver.Managed, size); err != nil {
		return err
	}
	c.host = c.device
	return s.drv.Optional().Advise(c.device, size, driver.AdvisePreferGPU)
}
