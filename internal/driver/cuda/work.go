package cuda

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// bytesToBoundary is the distance from addr to the next place where one registration of pinned memory may end and
// another begin. The driver refuses an operation that spans two, and splitting other memory there does no harm.
func (d *Device) bytesToBoundary(addr uintptr) int {
	return d.pinned.piece - int(addr%uintptr(d.pinned.piece))
}

// Copy implements driver.Work.
func (d *Device) Copy(s driver.Stream, dst, src uintptr, size int) error {
	return d.submit(func(c cu.Caller) cu.Status { return d.copy(c, s, dst, src, size) })
}

func (d *Device) copy(c cu.Caller, s driver.Stream, dst, src uintptr, size int) (status cu.Status) {
	for size > 0 && status.OK() {
		n := min(size, d.bytesToBoundary(dst), d.bytesToBoundary(src))
		status = c.MemcpyAsync(dst, src, n, uintptr(s))
		dst, src, size = dst+uintptr(n), src+uintptr(n), size-n
	}
	return status
}

// CopyRows implements driver.Work.
func (d *Device) CopyRows(s driver.Stream, r driver.Rows) error {
	if r.DstPitch == r.Width && r.SrcPitch == r.Width {
		return d.Copy(s, r.Dst, r.Src, r.Width*r.Count)
	}
	return d.submit(func(c cu.Caller) (status cu.Status) {
		params := ffi.New[cu.MEMCPY2D](c.Frame)
		for r.Count > 0 && status.OK() {
			band := r
			band.Count = max(1, min(r.Count, d.rowsInPiece(r.Dst, r.DstPitch, r.Width), d.rowsInPiece(r.Src, r.SrcPitch, r.Width)))
			status = d.copyBand(c, s, band, params)
			r = skipRows(r, band.Count)
		}
		return status
	})
}

func (d *Device) rowsInPiece(addr uintptr, pitch, width int) int {
	if room := d.bytesToBoundary(addr); room >= width {
		return (room-width)/pitch + 1
	}
	return 0
}

func skipRows(r driver.Rows, n int) driver.Rows {
	r.Dst += uintptr(n * r.DstPitch)
	r.Src += uintptr(n * r.SrcPitch)
	r.Count -= n
	return r
}

// copyBand copies one row, or several that lie within one piece on each side.
func (d *Device) copyBand(c cu.Caller, s driver.Stream, r driver.Rows, params *cu.MEMCPY2D) (status cu.Status) {
	if r.Count > 1 && max(r.DstPitch, r.SrcPitch) <= d.maxPitch {
		*params = cu.MEMCPY2D{
			SrcMemoryType: cu.MEMORYTYPE_UNIFIED, SrcDevice: r.Src, SrcPitch: r.SrcPitch,
			DstMemoryType: cu.MEMORYTYPE_UNIFIED, DstDevice: r.Dst, DstPitch: r.DstPitch,
			WidthInBytes: r.Width, Height: r.Count,
		}
		// The driver reserves the right to refuse pitches that it did not choose itself.
		if status := c.Memcpy2DAsync(params, uintptr(s)); status.Result != cu.ERROR_INVALID_VALUE {
			return status
		}
	}
	for ; r.Count > 0 && status.OK(); r = skipRows(r, 1) {
		status = d.copy(c, s, r.Dst, r.Src, r.Width)
	}
	return status
}

// Fill implements driver.Work.
func (d *Device) Fill(s driver.Stream, dst uintptr, value uint32, width, count int) error {
	if width != 1 && width != 2 && width != 4 || dst%uintptr(width) != 0 {
		return fmt.Errorf("fill %d-byte elements at %#x: they must be 1, 2 or 4 bytes wide and aligned to that", width, dst)
	}
	return d.submit(func(c cu.Caller) (status cu.Status) {
		for count > 0 && status.OK() {
			n := min(count, d.bytesToBoundary(dst)/width)
			switch width {
			case 1:
				status = c.MemsetD8Async(dst, uint8(value), n, uintptr(s))
			case 2:
				status = c.MemsetD16Async(dst, uint16(value), n, uintptr(s))
			default:
				status = c.MemsetD32Async(dst, value, n, uintptr(s))
			}
			dst, count = dst+uintptr(n*width), count-n
		}
		return status
	})
}
