package standin

// SetAmpere takes a bit for each GPU that poses as compute capability 8 rather than 9.
func (d *Driver) SetAmpere(gpus int) { d.set("ampere_gpus", gpus) }

// SliceOneGPU makes the GPUs pose as MIG slices of one: their UUIDs differ, and their PCI address does not.
func (d *Driver) SliceOneGPU() { d.set("one_bus", 1) }
