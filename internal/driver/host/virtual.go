package host

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpumem/gpumem/internal/driver"
)

var errMappings = fmt.Errorf("%w: the process is out of memory mappings; raise the vm.max_map_count sysctl", driver.ErrOutOfMemory)

// notInPageFile is the offset of a shared page. No page is its neighbour.
const notInPageFile = -maxSize

// page is a range of the page file or, if it is shared, a file of its own.
type page struct {
	offset, size int
	refs         int      // its handle and its mappings
	file         *os.File // of a shared page, while it has a handle
	imported     bool
}

func (p *page) closeFile() error {
	if p.file == nil {
		return nil
	}
	defer func() { p.file = nil }()
	return p.file.Close()
}

// checkPageRequest is checkRequest for virtual memory.
func (d *Device) checkPageRequest(size int) error {
	if err := d.Supports(driver.FeatureVirtualMemory); err != nil {
		return err
	}
	if err := d.checkRequest(size); err != nil {
		return err
	}
	if size%pageSize != 0 {
		return fmt.Errorf("the size %d is not a multiple of the page size, %d", size, pageSize)
	}
	return nil
}

// Reserve sets addresses aside.
func (d *Device) Reserve(size int) (uintptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkPageRequest(size); err != nil {
		return 0, err
	}
	addr, err := reserveAddresses(size)
	if err != nil {
		return 0, err
	}
	d.reservations.Set(addr, &region{extent: extent{addr, size}})
	return addr, nil
}

// Unreserve takes a whole, empty reservation.
func (d *Device) Unreserve(addr uintptr, size int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := extent{addr, size}
	if r, ok := d.reservations.Get(addr); !ok || r.size != size {
		return fmt.Errorf("unreserve %v: not a whole reservation", e)
	}
	if m := d.regions.overlapping(e); m != nil {
		return fmt.Errorf("unreserve %v: %v are still mapped", e, m.extent)
	}
	if err := unreserveAddresses(addr, size); err != nil {
		return err
	}
	d.reservations.Delete(addr)
	return nil
}

// CreatePage makes a page that takes no real memory until it is touched.
func (d *Device) CreatePage(size int) (driver.Page, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkPageRequest(size); err != nil {
		return 0, err
	}
	if err := d.fits(driver.GPU, size); err != nil {
		return 0, err
	}
	offset, err := d.file.extend(size)
	if err != nil {
		return 0, err
	}
	handle := driver.Page(d.newHandle())
	d.pages[handle] = &page{offset: offset, size: size, refs: 1}
	d.held += size
	return handle, nil
}

// ReleasePage ends the handle. The memory goes with its last mapping.
func (d *Device) ReleasePage(handle driver.Page) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, err := lookup(d.pages, "page", handle)
	if err != nil {
		return err
	}
	delete(d.pages, handle)
	return errors.Join(p.closeFile(), d.unref(p))
}

func (d *Device) unref(p *page) error {
	if p.refs--; p.refs > 0 || p.imported {
		return nil
	}
	d.held -= p.size
	if p.offset == notInPageFile {
		return nil // The kernel frees it once no process maps it.
	}
	return d.file.punch(p.offset, p.size)
}

// Map places a whole page, without access.
func (d *Device) Map(addr uintptr, size int, handle driver.Page) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkPageRequest(size); err != nil {
		return err
	}
	p, err := lookup(d.pages, "page", handle)
	if err != nil {
		return err
	}
	m := &region{extent: extent{addr, size}, kind: driver.GPU, page: p, parent: d.reservations.at(addr)}
	if err := d.checkMap(m); err != nil {
		return fmt.Errorf("map %v: %w", m.extent, err)
	}
	if err := d.file.mapAt(addr, p); err != nil {
		return err
	}
	p.refs++
	d.boundaries -= d.countBoundaries(m.extent)
	d.regions.Set(addr, m)
	d.boundaries += d.countBoundaries(m.extent)
	return nil
}

func (d *Device) checkMap(m *region) error {
	switch {
	case m.size != m.page.size:
		return fmt.Errorf("the page has %d bytes and maps only as a whole", m.page.size)
	case m.addr%pageSize != 0:
		return errors.New("the address is not a multiple of the page size")
	case m.parent == nil || !m.parent.holds(m.extent):
		return errors.New("not within one reservation")
	case d.regions.overlapping(m.extent) != nil:
		return errors.New("already mapped")
	case d.boundaries >= d.maxBoundaries:
		return errMappings
	}
	return nil
}

// countBoundaries says at how many of e's two ends Linux starts a new mapping, of which vm.max_map_count limits the
// number. Linux merges neighbours that are adjacent in the file too.
func (d *Device) countBoundaries(e extent) int {
	count := 0
	for _, addr := range [...]uintptr{e.addr, e.end()} {
		left, right := d.pageAt(addr-1), d.pageAt(addr)
		joined := left != nil && right != nil && left.offset+left.size == right.offset
		if !joined && (left != nil || right != nil) {
			count++
		}
	}
	return count
}

func (d *Device) pageAt(addr uintptr) *page {
	if r := d.regions.at(addr); r != nil {
		return r.page
	}
	return nil
}

// mappingsUnder returns the adjacent mappings of one reservation that cover e.
func (d *Device) mappingsUnder(e extent) ([]*region, error) {
	if r := d.reservations.at(e.addr); r == nil || !r.holds(e) {
		return nil, fmt.Errorf("%v are not within one reservation", e)
	}
	var run []*region
	for next := e.addr; next < e.end(); {
		m := d.regions.at(next)
		if m == nil {
			return nil, fmt.Errorf("%v are not mapped at %#x", e, next)
		}
		run, next = append(run, m), m.end()
	}
	return run, nil
}

func (d *Device) wholeMappings(e extent) ([]*region, error) {
	run, err := d.mappingsUnder(e)
	if err == nil && (run[0].addr != e.addr || run[len(run)-1].end() != e.end()) {
		return nil, fmt.Errorf("%v cover only part of a mapping", e)
	}
	return run, err
}

// Grant makes whole mappings readable and writable.
func (d *Device) Grant(addr uintptr, size int) error { return d.grant(addr, size, true) }

func (d *Device) grant(addr uintptr, size int, writable bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkPageRequest(size); err != nil {
		return err
	}
	run, err := d.wholeMappings(extent{addr, size})
	if err != nil {
		return fmt.Errorf("grant: %w", err)
	}
	if err := allowAccess(addr, size, writable); err != nil {
		return err
	}
	for _, m := range run {
		m.granted = true
	}
	return nil
}

// Unmap removes whole mappings without waiting for queued work.
func (d *Device) Unmap(addr uintptr, size int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	run, err := d.wholeMappings(extent{addr, size})
	if err != nil {
		return fmt.Errorf("unmap: %w", err)
	}
	if err := clearAddresses(addr, size); err != nil {
		return err
	}
	for _, m := range run {
		d.invalidate(m)
		d.boundaries -= d.countBoundaries(m.extent)
		d.regions.Delete(m.addr)
		d.boundaries += d.countBoundaries(m.extent)
		err = errors.Join(err, d.unref(m.page))
	}
	return err
}
