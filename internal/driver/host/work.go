package host

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// Copy queues a copy.
func (d *Device) Copy(s driver.Stream, dst, src uintptr, size int) error {
	return d.CopyRows(s, driver.Rows{Dst: dst, Src: src, DstPitch: size, SrcPitch: size, Width: size, Count: 1})
}

// CopyRows queues a copy of a rectangle. The gaps between its rows must be valid memory too.
func (d *Device) CopyRows(s driver.Stream, r driver.Rows) error {
	if r.Width <= 0 || r.Count <= 0 || min(r.DstPitch, r.SrcPitch) < r.Width {
		return fmt.Errorf("copy %+v: the width and count must be positive, and no pitch below the width", r)
	}
	if r.Width > maxSize || r.Count-1 > maxSize/max(r.DstPitch, r.SrcPitch) {
		return fmt.Errorf("copy %+v: it spans more than a process can address", r)
	}
	return d.submit(s, op{code: opCopy, rows: r})
}

// CopyBatch queues the copies one by one.
func (d *Device) CopyBatch(s driver.Stream, list *driver.Copies) error {
	for i, size := range list.Sizes {
		if err := d.Copy(s, list.Dsts[i], list.Srcs[i], size); err != nil {
			return err
		}
	}
	return nil
}

// Fill queues a fill.
func (d *Device) Fill(s driver.Stream, dst uintptr, value uint32, width, count int) error {
	switch {
	case width != 1 && width != 2 && width != 4:
		return fmt.Errorf("fill: the width is %d, not 1, 2 or 4", width)
	case dst%uintptr(width) != 0:
		return fmt.Errorf("fill: %#x is not aligned to the width, %d", dst, width)
	case count <= 0 || count > maxSize:
		return fmt.Errorf("fill: the count %d is out of range", count)
	}
	return d.submit(s, op{code: opFill, rows: driver.Rows{Dst: dst, DstPitch: width, Width: width, Count: count}, value: value})
}

// Run queues fn. A memory fault in it loses the device, as one in a kernel would; any other panic is left alone.
func (d *Device) Run(s driver.Stream, fn func()) error {
	return d.submit(s, op{code: opRun, fn: fn})
}

func (d *Device) submit(handle driver.Stream, o op) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.usableStream(handle)
	if err != nil {
		return err
	}
	if err := d.bind(&o); err != nil {
		return fmt.Errorf("%s: %w", o.code, err)
	}
	if s.branch != nil {
		return s.branch.add(o)
	}
	d.enqueue(s, o)
	return nil
}

// bind finds the operation's regions, and checks that it may use memory of their kinds.
func (d *Device) bind(o *op) (err error) {
	if o.code == opRun {
		return nil
	}
	var dst, src driver.Kind
	if o.regions, dst, err = d.resolve(nil, o.dst()); err != nil {
		return err
	}
	if o.code == opFill && dst == driver.Pinned || o.code == opPrefetch && dst != driver.Managed {
		return fmt.Errorf("not possible on %s memory", dst)
	}
	if o.code != opCopy {
		return nil
	}
	if o.regions, src, err = d.resolve(o.regions, o.src()); err != nil {
		return err
	}
	if dst == driver.Pinned && src == driver.Pinned {
		return errors.New("both sides are pinned memory")
	}
	if o.dst().overlaps(o.src()) && rowsOverlap(o.rows) {
		return fmt.Errorf("the source, %v, overlaps the destination, %v", o.src(), o.dst())
	}
	return nil
}

// rowsOverlap walks both sides in address order, since rows may interleave without touching.
func rowsOverlap(r driver.Rows) bool {
	for i, j := 0, 0; i < r.Count && j < r.Count; {
		dst := extent{r.Dst + uintptr(i*r.DstPitch), r.Width}
		src := extent{r.Src + uintptr(j*r.SrcPitch), r.Width}
		switch {
		case dst.overlaps(src):
			return true
		case dst.addr < src.addr:
			i++
		default:
			j++
		}
	}
	return false
}
