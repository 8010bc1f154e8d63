package standin

// SetAmpere takes a bit for each GPU that poses as compute capability 8 rather than 9.
func (d *Driver) SetAmpere(gpus int) { d.set("ampere_gpus", gpus) }
