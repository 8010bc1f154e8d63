package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// numaVersion is the first driver that knows the NUMA attributes.
const numaVersion = 12020

// MemoryNode implements driver.HostMapping.
func (d *Device) MemoryNode() (int, error) {
	if d.api.Version < numaVersion {
		return 0, driver.Unsupported("the NVIDIA driver is older than CUDA 12.2, so it cannot say whether the GPU's memory is a NUMA node")
	}
	node, err := fetch(d, func(c cu.Caller, node *int32) cu.Status {
		*node = -1
		config := ffi.New[int32](c.Frame)
		status := c.DeviceGetAttribute(config, cu.DEVICE_ATTRIBUTE_NUMA_CONFIG, d.id)
		if !status.OK() || *config != cu.DEVICE_NUMA_CONFIG_NUMA_NODE {
			return status
		}
		return c.DeviceGetAttribute(node, cu.DEVICE_ATTRIBUTE_NUMA_ID, d.id)
	})
	if err == nil && node < 0 {
		return 0, driver.Unsupported("the GPU's memory is not a NUMA node, as it is on Grace Hopper")
	}
	return int(node), err
}

// SyncMemOps implements driver.HostMapping.
func (d *Device) SyncMemOps(addr uintptr) error {
	return d.manage(func(c cu.Caller) cu.Status {
		return c.PointerSetAttribute(ffi.Addr(c.Frame, ffi.Put[uint32](c.Frame, 1)), cu.POINTER_ATTRIBUTE_SYNC_MEMOPS, addr)
	})
}
