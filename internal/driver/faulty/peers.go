package faulty

import "github.com/gpumem/gpumem/internal/driver"

//revive:disable:exported driver.Device documents these methods.

func (d *Device) AsPeer() driver.Peer { return d.inner.AsPeer() }

func (d *Device) EnablePeer(p driver.Peer) error {
	return d.call("EnablePeer", func() error { return d.inner.EnablePeer(p) })
}

func (d *Device) GrantPeer(p driver.Peer, addr uintptr, size int) error {
	return d.call("GrantPeer", func() error { return d.inner.GrantPeer(p, addr, size) }, virtualMemory)
}

func (d *Device) CopyFromPeer(s driver.Stream, dst uintptr, p driver.Peer, src uintptr, size int) error {
	return d.call("CopyFromPeer", func() error { return d.inner.CopyFromPeer(s, dst, p, src, size) }, stream(s))
}
