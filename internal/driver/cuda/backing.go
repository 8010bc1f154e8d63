package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// BackingOf implements driver.Peers.
func (d *Device) BackingOf(addr uintptr) (b driver.Backing, err error) {
	err = d.manage(func(c cu.Caller) cu.Status {
		pool, name := ffi.New[uintptr](c.Frame), ffi.Put[int32](c.Frame, cu.POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
		status := c.PointerGetAttributes(1, name, ffi.Put(c.Frame, ffi.Addr(c.Frame, pool)), addr)
		if b.Pooled = *pool != 0; !status.OK() || b.Pooled {
			return status
		}
		base, length := ffi.New[uintptr](c.Frame), ffi.New[int](c.Frame)
		status = c.MemGetAddressRange(base, length, addr)
		if b.End = *base + uintptr(*length); !status.OK() || d.lacks[driver.FeatureVirtualMemory] != nil {
			return status
		}
		return d.describePage(c, addr, &b)
	})
	return b, err
}

// describePage leaves b as it is if addr lies in no mapped page, which the driver tells only by refusing its handle.
func (d *Device) describePage(c cu.Caller, addr uintptr, b *driver.Backing) cu.Status {
	page, properties := ffi.New[uint64](c.Frame), ffi.New[cu.MemAllocationProp](c.Frame)
	if status := c.MemRetainAllocationHandle(page, addr); !status.OK() {
		return unlessInapplicable(status)
	}
	status := c.MemGetAllocationPropertiesFromHandle(properties, *page)
	d.logCleanup(c.MemRelease(*page))
	b.Mapped, b.Exportable = true, properties.RequestedHandleTypes != 0
	return unlessInapplicable(status) // A multicast object need not have a page's properties.
}

func unlessInapplicable(status cu.Status) cu.Status {
	if status.Result == cu.ERROR_INVALID_VALUE || status.Result == cu.ERROR_NOT_SUPPORTED {
		return cu.Status{}
	}
	return status
}
