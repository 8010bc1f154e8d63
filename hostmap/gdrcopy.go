package hostmap

import (
	"github.com/gpumem/gpumem/hostmap/internal/gdr"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const errNoGPUMemory = driver.Unsupported("the host device has no GPU memory to map")

// gdrSource pins and maps whole chunks, so that small blocks share a page and never a second handle to it.
type gdrSource struct {
	drv     driver.Device
	session *gdr.Session
}

func openGDRCopy(dev *core.Device, cfg Config) (source, error) {
	if dev.Driver().Optional().HostMapping == nil {
		return nil, errNoGPUMemory
	}
	session, err := gdr.Open(cfg.GDRCopyLibrary)
	return gdrSource{dev.Driver(), session}, err
}

func (gdrSource) kind() driver.Kind { return driver.GPU }

func (s gdrSource) close() error { return s.session.Close() }

func (s gdrSource) fill(c *chunk, size int) (err error) {
	size = bytesize.RoundUp(size, gdr.PageSize)
	if c.device, err = s.allocAligned(c, size); err != nil {
		return err
	}
	if err := s.drv.Optional().SyncMemOps(c.device); err != nil {
		return err
	}
	if c.mapping, err = s.session.Map(c.device, size); err != nil {
		return err
	}
	c.onRelease(c.mapping.Close)
	c.host = c.mapping.Host
	return nil
}

// allocAligned returns size bytes that start a page, though the driver promises a multiple of 256 only.
func (s gdrSource) allocAligned(c *chunk, size int) (uintptr, error) {
	// A driver that allocates whole pages aligns to them too, and padding would then cost one more of its large units.
	if s.drv.Granularity(driver.GPU, size)%gdr.PageSize == 0 {
		addr, err := c.alloc(s.drv, driver.GPU, size)
		if err != nil || addr%gdr.PageSize == 0 {
			return addr, err
		}
		if err := c.release(); err != nil {
			return 0, err
		}
	}
	addr, err := c.alloc(s.drv, driver.GPU, size+gdr.PageSize)
	return uintptr(bytesize.RoundUp(int(addr), gdr.PageSize)), err
}
