package host

import (
	"fmt"
	"os"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
)

const wordSize = 4

// RegisterWords only notes the memory, so that operations on it can be checked.
func (d *Device) RegisterWords(addr uintptr, size int) (driver.Words, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkRequest(size); err != nil {
		return driver.Words{}, err
	}
	e := extent{addr, size}
	if addr == 0 || (addr|uintptr(size))%uintptr(os.Getpagesize()) != 0 || d.words.overlapping(e) != nil {
		return driver.Words{}, fmt.Errorf("register %v: not whole pages, or registered already", e)
	}
	d.words.Set(addr, &region{extent: e, kind: driver.Pinned})
	return driver.Words{Host: addr, Device: addr, Size: size}, nil
}

// UnregisterWords does not wait for work, so that a missing fence shows.
func (d *Device) UnregisterWords(w driver.Words) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, ok := d.words.Delete(w.Host)
	if !ok {
		return fmt.Errorf("unregister %#x: it is not registered", w.Host)
	}
	d.invalidate(r)
	return nil
}

// QueueWords queues stores and real waits, which another process can end.
func (d *Device) QueueWords(handle driver.Stream, w driver.Words, ops []driver.WordOp) error {
	for _, op := range ops {
		if op.Offset < 0 || op.Offset > w.Size-wordSize || (w.Device+uintptr(op.Offset))%wordSize != 0 {
			return fmt.Errorf("there is no word at offset %d of %d bytes", op.Offset, w.Size)
		}
	}
	regions, err := d.regionsOfWords(extent{w.Device, w.Size})
	if err != nil {
		return err
	}
	kept := slices.Clone(ops)
	return d.submit(handle, op{code: opRun, kernel: true, regions: regions, fn: func() { driver.RunWordOps(w.Device, kept, &d.latch) }})
}

func (d *Device) regionsOfWords(e extent) ([]*region, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.words.at(e.addr); r != nil && r.holds(e) {
		return []*region{r}, nil
	}
	regions, kind, err := d.resolve(nil, e)
	if err == nil && kind == driver.Managed {
		return nil, fmt.Errorf("%v are managed memory, where streams cannot store or wait", e)
	}
	return regions, err
}
