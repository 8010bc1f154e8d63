package host

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// CreateSharedPage makes a page that is a sealed file of its own.
func (d *Device) CreateSharedPage(size int) (driver.Page, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := errors.Join(d.Supports(driver.FeatureSharing), d.checkPageRequest(size)); err != nil {
		return 0, err
	}
	if err := d.fits(driver.GPU, size); err != nil {
		return 0, err
	}
	file, err := shm.Create("gpumem-shared", size)
	if err != nil {
		return 0, err
	}
	d.held += size
	return d.addSharedPage(&page{size: size, file: file}), nil
}

func (d *Device) addSharedPage(p *page) driver.Page {
	p.offset, p.refs = notInPageFile, 1
	handle := driver.Page(d.newHandle())
	d.pages[handle] = p
	return handle
}

// ExportPage gives a descriptor that the kernel holds to the access asked for.
func (d *Device) ExportPage(handle driver.Page, writable bool) (*os.File, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usable(); err != nil {
		return nil, err
	}
	p, err := lookup(d.pages, "page", handle)
	switch {
	case err != nil:
		return nil, err
	case p.file == nil:
		return nil, fmt.Errorf("export page %#x: it was not made for sharing", uint64(handle))
	case writable:
		return shm.Duplicate(p.file)
	}
	return shm.ReadOnly(p.file)
}

// ImportPage does not count against the capacity, since the memory is its maker's.
func (d *Device) ImportPage(f *os.File, size int) (driver.Page, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := errors.Join(d.Supports(driver.FeatureSharing), d.checkPageRequest(size)); err != nil {
		return 0, err
	}
	if err := shm.Check(f, size); err != nil {
		return 0, fmt.Errorf("import: %w", err)
	}
	file, err := shm.Duplicate(f)
	if err != nil {
		return 0, err
	}
	return d.addSharedPage(&page{size: size, file: file, imported: true}), nil
}

// GrantRead makes whole mappings readable. Work that writes to them faults.
func (d *Device) GrantRead(addr uintptr, size int) error { return d.grant(addr, size, false) }
