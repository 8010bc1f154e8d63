package cuda

import (
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// openPages is what OpenToPeer needs, since the driver grants access only to what is mapped already.
type openPages struct {
	mu    sync.Mutex
	sizes map[uintptr]int // of the mappings, by address
	peers []driver.Peer
}

func (o *openPages) add(addr uintptr, size int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.sizes == nil {
		o.sizes = map[uintptr]int{}
	}
	o.sizes[addr] = size
}

// remove takes a run of whole mappings.
func (o *openPages) remove(addr uintptr, size int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for at := addr; at < addr+uintptr(size) && o.sizes[at] > 0; {
		next := at + uintptr(o.sizes[at])
		delete(o.sizes, at)
		at = next
	}
}

// OpenToPeer is GrantPeer for every mapping of the device, now and from now on.
func (d *Device) OpenToPeer(p driver.Peer) error {
	d.open.mu.Lock()
	defer d.open.mu.Unlock()
	if slices.Contains(d.open.peers, p) {
		return nil
	}
	for addr, size := range d.open.sizes {
		if err := d.GrantPeer(p, addr, size); err != nil {
			return err
		}
	}
	d.open.peers = append(d.open.peers, p)
	return nil
}

// grantOpenPeers follows the device's own grant.
func (d *Device) grantOpenPeers(addr uintptr, size int) error {
	d.open.mu.Lock()
	peers := d.open.peers
	d.open.mu.Unlock()
	for _, p := range peers {
		if err := d.grantTo(cu.MemLocation{Type: cu.MEM_LOCATION_TYPE_DEVICE, Id: p.ID}, addr, size); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) grantTo(gpu cu.MemLocation, addr uintptr, size int) error {
	return d.manage(func(c cu.Caller) cu.Status {
		access := ffi.Put(c.Frame, cu.MemAccessDesc{Location: gpu, Flags: cu.MEM_ACCESS_FLAGS_PROT_READWRITE})
		return c.MemSetAccess(addr, size, access, 1)
	})
}
