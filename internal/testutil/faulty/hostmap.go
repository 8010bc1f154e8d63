package faulty

//revive:disable:exported driver.Device documents these methods.

func (d *Device) MemoryNode() (int, error) { return query(d, "MemoryNode", d.optional.MemoryNode) }

func (d *Device) SyncMemOps(addr uintptr) error {
	return d.call("SyncMemOps", func() error { return d.optional.SyncMemOps(addr) })
}
