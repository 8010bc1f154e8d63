package host

import (
	"fmt"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem/internal/driver"
)

// extent is a range of addresses.
type extent struct {
	addr uintptr
	size int
}

func (e extent) end() uintptr { return e.addr + uintptr(e.size) }

func (e extent) holds(inner extent) bool {
	return e.addr <= inner.addr && inner.addr < e.end() && inner.size > 0 && inner.size <= int(e.end()-inner.addr)
}

func (e extent) overlaps(other extent) bool { return e.addr < other.end() && other.addr < e.end() }

func (e extent) String() string { return fmt.Sprintf("%d bytes at %#x", e.size, e.addr) }

// region is one lifetime of some addresses: an allocation, a mapping, a reservation, or a pool's block or segment.
// Queued work points at its regions, so it is not fooled when the addresses are handed out again.
type region struct {
	extent
	kind    driver.Kind
	parent  *region // a mapping's reservation, or a block's segment
	page    *page   // of a mapping
	granted bool    // of a mapping
	span    *span   // of a block
	running int     // operations that are touching it now
	gone    bool
}

func (r *region) direct() bool { return r.parent == nil }

// addressMap holds disjoint regions by their first address.
type addressMap struct {
	btree.Map[uintptr, *region]
}

// overlapping returns the last region that shares an address with e, or nil.
func (m *addressMap) overlapping(e extent) *region {
	var found *region
	m.Descend(e.end()-1, func(_ uintptr, r *region) bool {
		if r.end() > e.addr {
			found = r
		}
		return false
	})
	return found
}

func (m *addressMap) at(addr uintptr) *region { return m.overlapping(extent{addr, 1}) }

// resolve appends the regions that make up e, which must lie in one allocation or one run of granted mappings.
func (d *Device) resolve(regions []*region, e extent) ([]*region, driver.Kind, error) {
	first := d.regions.at(e.addr)
	switch {
	case first == nil || first.kind == driver.Host:
		return nil, 0, fmt.Errorf("%v are not GPU, pinned or managed memory of this device: they are freed, unmapped or ordinary host memory", e)
	case first.page == nil && !first.holds(e):
		return nil, 0, fmt.Errorf("%v do not fit their allocation of %v", e, first.extent)
	case first.span != nil:
		return append(regions, first, first.parent), first.kind, nil
	case first.direct():
		return append(regions, first), first.kind, nil
	}
	run, err := d.mappingsUnder(e)
	if err != nil {
		return nil, 0, err
	}
	for _, m := range run {
		if !m.granted {
			return nil, 0, fmt.Errorf("access to the mapping of %v has not been granted", m.extent)
		}
	}
	return append(regions, run...), driver.GPU, nil
}

// invalidate marks a region as freed. Once it returns, no copy or fill that was queued on the region touches its
// addresses.
func (d *Device) invalidate(r *region) {
	r.gone = true
	if r.running > 0 {
		d.trip(fmt.Errorf("illegal address: %v were released under running work", r.extent))
		d.activeOps.Wait()
	}
}
