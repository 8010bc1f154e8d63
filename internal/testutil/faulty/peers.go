package faulty

import "github.com/gpumem/gpumem/internal/driver"

// ExpectPeers lets streams wait for events that this wrapper has not seen, which may be another device's.
func (d *Device) ExpectPeers() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hasPeers = true
}

// awaited is an event that a stream is to wait for.
type awaited driver.Event

func (e awaited) problem(d *Device) string {
	if d.hasPeers {
		return ""
	}
	return event(driver.Event(e)).problem(d)
}

//revive:disable:exported driver.Device documents these methods.

func (d *Device) AsPeer() driver.Peer { return d.optional.AsPeer() }

func (d *Device) EnablePeer(p driver.Peer) error {
	return d.call("EnablePeer", func() error { return d.optional.EnablePeer(p) })
}

func (d *Device) GrantPeer(p driver.Peer, addr uintptr, size int) error {
	return d.call("GrantPeer", func() error { return d.optional.GrantPeer(p, addr, size) }, virtualMemory)
}

func (d *Device) OpenToPeer(p driver.Peer) error {
	return d.call("OpenToPeer", func() error { return d.optional.OpenToPeer(p) }, virtualMemory)
}

func (d *Device) BackingOf(addr uintptr) (driver.Backing, error) {
	return query(d, "BackingOf", func() (driver.Backing, error) { return d.optional.BackingOf(addr) })
}

func (d *Device) CopyFromPeer(s driver.Stream, dst uintptr, p driver.Peer, src uintptr, size int) error {
	return d.call("CopyFromPeer", func() error { return d.optional.CopyFromPeer(s, dst, p, src, size) }, stream(s))
}
