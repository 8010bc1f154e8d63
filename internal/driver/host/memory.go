package host

import (
	"fmt"
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// Available reports the capacity that nobody holds.
func (d *Device) Available() (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.available(), d.usable()
}

func (d *Device) available() int { return d.info.Memory - d.held }

// Granularity is the system's page size.
func (d *Device) Granularity(driver.Kind, int) int { return os.Getpagesize() }

// checkRequest checks what every request for memory or addresses must meet.
func (d *Device) checkRequest(size int) error {
	switch {
	case size <= 0:
		return fmt.Errorf("the size %d is not positive", size)
	case size > maxSize:
		return fmt.Errorf("%w: %s is more than a process can address", driver.ErrOutOfMemory, bytesize.Format(size))
	}
	return d.usable()
}

// fits checks size against the capacity. Other kinds than GPU are not counted, and only need to be plausible.
func (d *Device) fits(kind driver.Kind, size int) error {
	if kind == driver.GPU && size > d.available() {
		return fmt.Errorf("%w: %s asked of the host device, which has %s free of %s", driver.ErrOutOfMemory,
			bytesize.Format(size), bytesize.Format(d.available()), bytesize.Format(d.info.Memory))
	}
	if size > d.info.Memory && size > hostmem.Total() {
		return fmt.Errorf("%w: %s of %s memory asked of a machine that has %s", driver.ErrOutOfMemory,
			bytesize.Format(size), kind, bytesize.Format(hostmem.Total()))
	}
	return nil
}

func footprint(size int) int { return bytesize.RoundUp(size, os.Getpagesize()) }

// allocRegion takes plain memory from the system.
func (d *Device) allocRegion(kind driver.Kind, size int) (*region, error) {
	if err := d.fits(kind, footprint(size)); err != nil {
		return nil, err
	}
	addr, err := hostmem.Alloc(size)
	if err != nil {
		return nil, err
	}
	if kind == driver.GPU {
		d.held += footprint(size)
	}
	return &region{extent: extent{addr, size}, kind: kind}, nil
}

// freeRegion undoes allocRegion.
func (d *Device) freeRegion(r *region) error {
	d.invalidate(r)
	if err := hostmem.Free(r.addr, r.size); err != nil {
		r.gone = false
		return err
	}
	if r.kind == driver.GPU {
		d.held -= footprint(r.size)
	}
	return nil
}

// Alloc maps sparse memory.
func (d *Device) Alloc(kind driver.Kind, size int) (uintptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if kind >= driver.KindCount {
		return 0, fmt.Errorf("alloc: %v is not a kind of memory", kind)
	}
	if err := d.checkRequest(size); err != nil {
		return 0, err
	}
	r, err := d.allocRegion(kind, size)
	if err != nil {
		return 0, err
	}
	d.regions.Set(r.addr, r)
	return r.addr, nil
}

// Free does not wait for work, so that a missing fence shows.
func (d *Device) Free(kind driver.Kind, addr uintptr, size int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, ok := d.regions.Get(addr)
	if !ok || !r.direct() {
		return fmt.Errorf("free %#x: not the result of an Alloc, or already freed", addr)
	}
	if r.kind != kind || r.size != size {
		return fmt.Errorf("free %d bytes of %s memory at %#x: it was allocated as %d bytes of %s memory", size, kind, addr, r.size, r.kind)
	}
	if err := d.freeRegion(r); err != nil {
		return err
	}
	d.regions.Delete(addr)
	return nil
}

// KindOf classifies any address.
func (d *Device) KindOf(addr uintptr) (driver.Kind, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.regions.at(addr); r != nil {
		return r.kind, nil
	}
	return driver.Host, nil
}

// Prefetch has nothing to move, but the memory must still be live when the stream reaches it.
func (d *Device) Prefetch(s driver.Stream, addr uintptr, size int, to driver.Kind) error {
	if to != driver.GPU && to != driver.Host {
		return fmt.Errorf("prefetch to %s: the target must be gpu or host", to)
	}
	return d.submit(s, op{code: opPrefetch, rows: driver.Rows{Dst: addr, Width: size, Count: 1}})
}

// Advise only checks its arguments.
func (d *Device) Advise(addr uintptr, size int, advice driver.Advice) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if advice >= driver.AdviceCount {
		return fmt.Errorf("advise: there is no advice number %d", advice)
	}
	e := extent{addr, size}
	if r := d.regions.at(addr); r == nil || r.kind != driver.Managed || !r.holds(e) {
		return fmt.Errorf("advise: %v are not within one allocation of managed memory", e)
	}
	return d.usable()
}
