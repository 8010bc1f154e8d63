package host

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

var errNoPeers = fmt.Errorf("%w: the host device shares no memory with another device", errors.ErrUnsupported)

// AsPeer names no GPU.
func (d *Device) AsPeer() driver.Peer { return driver.Peer{} }

// EnablePeer is unsupported.
func (d *Device) EnablePeer(driver.Peer) error { return errNoPeers }

// GrantPeer is unsupported.
func (d *Device) GrantPeer(driver.Peer, uintptr, int) error { return errNoPeers }

// CopyFromPeer is unsupported.
func (d *Device) CopyFromPeer(driver.Stream, uintptr, driver.Peer, uintptr, int) error {
	return errNoPeers
}
