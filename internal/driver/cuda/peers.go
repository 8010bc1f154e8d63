package cuda

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// AsPeer implements driver.Peers.
func (d *Device) AsPeer() driver.Peer { return driver.Peer{ID: d.id, Context: d.context} }

// EnablePeer implements driver.Peers.
func (d *Device) EnablePeer(p driver.Peer) error {
	linked, err := fetch(d, func(c cu.Caller, linked *int32) cu.Status { return c.DeviceCanAccessPeer(linked, d.id, p.ID) })
	if err != nil {
		return err
	}
	if linked == 0 {
		return fmt.Errorf("%w: the driver offers no peer access between these GPUs; see nvidia-smi topo -p2p r", errors.ErrUnsupported)
	}
	err = d.manage(func(c cu.Caller) cu.Status { return c.CtxEnablePeerAccess(p.Context, 0) })
	switch cu.ResultOf(err) {
	case cu.ERROR_PEER_ACCESS_ALREADY_ENABLED:
		return nil
	case cu.ERROR_PEER_ACCESS_UNSUPPORTED, cu.ERROR_TOO_MANY_PEERS:
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	default:
		return err
	}
}

// GrantPeer implements driver.Peers.
func (d *Device) GrantPeer(p driver.Peer, addr uintptr, size int) error {
	err := d.manageFor(driver.FeatureVirtualMemory, func(c cu.Caller) (status cu.Status) {
		base, length := ffi.New[uintptr](c.Frame), ffi.New[int](c.Frame)
		owner := ffi.Put(c.Frame, d.location())
		wanted := ffi.Put(c.Frame, cu.MemAccessDesc{Location: cu.MemLocation{Type: cu.MEM_LOCATION_TYPE_DEVICE, Id: p.ID}})
		ours, theirs := ffi.New[uint64](c.Frame), ffi.New[uint64](c.Frame)
		for at := addr; at < addr+uintptr(size) && status.OK(); at = *base + uintptr(*length) {
			if status = c.MemGetAddressRange(base, length, at); status.OK() {
				status = c.MemGetAccess(theirs, &wanted.Location, *base)
			}
			if !status.OK() || *theirs != 0 {
				continue
			}
			if status = c.MemGetAccess(ours, owner, *base); status.OK() && *ours != 0 {
				wanted.Flags = int32(*ours)
				status = c.MemSetAccess(*base, *length, wanted, 1)
			}
		}
		return status
	})
	switch cu.ResultOf(err) {
	case cu.ERROR_INVALID_VALUE, cu.ERROR_INVALID_DEVICE, cu.ERROR_NOT_PERMITTED, cu.ERROR_NOT_SUPPORTED, cu.ERROR_PEER_ACCESS_UNSUPPORTED:
		return fmt.Errorf("%w: the driver does not open these pages to the other GPU: %w", errors.ErrUnsupported, err)
	default:
		return err
	}
}

// CopyFromPeer implements driver.Peers.
func (d *Device) CopyFromPeer(s driver.Stream, dst uintptr, p driver.Peer, src uintptr, size int) error {
	return d.submit(func(c cu.Caller) cu.Status {
		return c.MemcpyPeerAsync(dst, d.context, src, p.Context, size, uintptr(s))
	})
}
