package host

import "github.com/gpumem/gpumem/internal/driver"

const errNoGPUMemory = driver.Unsupported("the host device has no GPU memory to map")

// MemoryNode is unsupported.
func (d *Device) MemoryNode() (int, error) { return 0, errNoGPUMemory }

// SyncMemOps is unsupported.
func (d *Device) SyncMemOps(uintptr) error { return errNoGPUMemory }
