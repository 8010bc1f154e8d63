package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

func (g *gpu) location() cu.MemLocation {
	return cu.MemLocation{Type: cu.MEM_LOCATION_TYPE_DEVICE, Id: g.id}
}

func (g *gpu) pageProperties(c cu.Caller) *cu.MemAllocationProp {
	properties := ffi.Put(c.Frame, cu.MemAllocationProp{Type: cu.MEM_ALLOCATION_TYPE_PINNED, Location: g.location()})
	if g.rdma { // A network card can register only pages that were created for it.
		properties.AllocFlags.GpuDirectRDMACapable = 1
	}
	return properties
}

// Reserve implements driver.VirtualMemory.
func (d *Device) Reserve(size int) (uintptr, error) {
	return fetchFor(d, driver.FeatureVirtualMemory, func(c cu.Caller, addr *uintptr) cu.Status {
		return c.MemAddressReserve(addr, size, d.info.PageSize, 0, 0)
	})
}

// Unreserve implements driver.VirtualMemory.
func (d *Device) Unreserve(addr uintptr, size int) error {
	return d.release(func(c cu.Caller) cu.Status { return c.MemAddressFree(addr, size) })
}

// CreatePage implements driver.VirtualMemory.
func (d *Device) CreatePage(size int) (driver.Page, error) {
	if err := d.couldFit(driver.GPU, size); err != nil {
		return 0, err
	}
	page, err := fetchFor(d, driver.FeatureVirtualMemory, func(c cu.Caller, page *uint64) cu.Status {
		return c.MemCreate(page, size, d.pageProperties(c), 0)
	})
	return driver.Page(page), err
}

// ReleasePage implements driver.VirtualMemory.
func (d *Device) ReleasePage(page driver.Page) error {
	return d.release(func(c cu.Caller) cu.Status { return c.MemRelease(uint64(page)) })
}

// Map implements driver.VirtualMemory.
func (d *Device) Map(addr uintptr, size int, page driver.Page) error {
	err := d.manage(func(c cu.Caller) cu.Status { return c.MemMap(addr, size, 0, uint64(page), 0) })
	if err == nil {
		d.open.add(addr, size)
	}
	return err
}

// Grant implements driver.VirtualMemory.
func (d *Device) Grant(addr uintptr, size int) error {
	if err := d.grantTo(d.location(), addr, size); err != nil {
		return err
	}
	return d.grantOpenPeers(addr, size)
}

// Unmap implements driver.VirtualMemory.
func (d *Device) Unmap(addr uintptr, size int) error {
	d.open.remove(addr, size)
	return d.release(func(c cu.Caller) cu.Status { return c.MemUnmap(addr, size) })
}
