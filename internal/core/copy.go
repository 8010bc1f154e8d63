package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// bounceSize is the pinned memory through which one copy between Host and GPU memory goes, piece by piece.
const bounceSize = 4 * bytesize.MiB

var errOverlap = errors.New("the source and the destination overlap; copy through another buffer")

// CopyFrom queues a copy of all of src.
func (b Buffer) CopyFrom(s *Stream, src Buffer) error {
	return b.copyFrom(s, src, func(to, from Ref) (driver.Rows, error) {
		if to.Size != from.Size {
			return driver.Rows{}, fmt.Errorf("the source has %d bytes and the destination %d", from.Size, to.Size)
		}
		return driver.Rows{Width: to.Size, Count: 1}, nil
	})
}

// CopyRowsFrom queues a copy of a rectangle. In rows, Dst and Src are offsets, and the caller has checked the bounds.
func (b Buffer) CopyRowsFrom(s *Stream, src Buffer, rows driver.Rows) error {
	return b.copyFrom(s, src, func(Ref, Ref) (driver.Rows, error) { return rows, nil })
}

func (b Buffer) copyFrom(s *Stream, src Buffer, plan func(to, from Ref) (driver.Rows, error)) error {
	if err := s.Check(); err != nil {
		return err
	}
	to, err := b.Acquire(s, Write)
	if err != nil {
		return fmt.Errorf("destination: %w", err)
	}
	defer to.Release()
	from, err := src.Acquire(s, Read)
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	defer from.Release()
	rows, err := plan(to, from)
	if err != nil {
		return err
	}
	inViews := rows
	rows.Dst += to.Addr
	rows.Src += from.Addr
	if err = s.CopyRows(to.Kind, from.Kind, rows); err == nil && s.races != nil {
		s.noteCopy(b, src, inViews)
	}
	return s.dev.CountCopy(directions[to.Kind][from.Kind], rows.Width*rows.Count, err)
}

// CopyRows queues a copy between pinned buffers of any kinds.
func (s *Stream) CopyRows(dst, src driver.Kind, r driver.Rows) error {
	if r.Width == 0 || r.Count == 0 {
		return nil
	}
	if r.Count == 1 || r.DstPitch == r.Width && r.SrcPitch == r.Width {
		r.Width, r.Count = r.Width*r.Count, 1
		r.DstPitch, r.SrcPitch = r.Width, r.Width
	}
	switch {
	case r.Dst == r.Src && r.DstPitch == r.SrcPitch:
		return nil
	case overlaps(r):
		return errOverlap
	case s.Capturing() && (dst == driver.Host || src == driver.Host):
		return errNeedsCPU
	case s.Capturing() && dst == driver.Pinned && src == driver.Pinned:
		return s.copyRowsByKernel(r)
	case dst == driver.GPU && src == driver.Host, dst == driver.Host && src == driver.GPU:
		return s.bounce(r, dst == driver.GPU)
	case dst == driver.Host, src == driver.Host, dst == driver.Pinned && src == driver.Pinned:
		// The driver would make these copies during the call, out of stream order.
		return s.copyOnCPU(r)
	}
	return s.copyOnDevice(r)
}

// overlaps reports whether any row read shares a byte with any row written.
func overlaps(r driver.Rows) bool {
	dst, src, width := r.Dst, r.Src, uintptr(r.Width)
	lastDst, lastSrc := dst+uintptr((r.Count-1)*r.DstPitch), src+uintptr((r.Count-1)*r.SrcPitch)
	if lastDst+width <= src || lastSrc+width <= dst {
		return false
	}
	for dst <= lastDst && src <= lastSrc {
		switch {
		case dst+width <= src:
			dst += uintptr(r.DstPitch)
		case src+width <= dst:
			src += uintptr(r.SrcPitch)
		default:
			return true
		}
	}
	return false
}

func (s *Stream) copyOnDevice(r driver.Rows) error {
	handle, err := s.timeline.Enter()
	if err != nil {
		return err
	}
	defer s.timeline.Exit()
	if r.Count == 1 {
		return s.dev.drv.Copy(handle, r.Dst, r.Src, r.Width)
	}
	return s.dev.drv.CopyRows(handle, r)
}

func (s *Stream) copyOnCPU(r driver.Rows) error {
	return s.QueueOnCPU(func() {
		for i := range r.Count {
			copy(driver.Bytes(r.Dst+uintptr(i*r.DstPitch), r.Width), driver.Bytes(r.Src+uintptr(i*r.SrcPitch), r.Width))
		}
	})
}

// bounce copies between Host and GPU memory in stream order, which the driver's own staging does not keep.
func (s *Stream) bounce(r driver.Rows, toGPU bool) error {
	width := min(r.Width, bounceSize)
	count := min(r.Count, bounceSize/width)
	stage, err := s.dev.staging.Alloc(s, width*count)
	if err != nil {
		return fmt.Errorf("pinned staging memory: %w", err)
	}
	defer stage.Free() //nolint:errcheck // Fails only once the device has closed.
	pin, err := stage.Acquire(s, Write)
	if err != nil {
		return err
	}
	defer pin.Release()
	first, second := s.copyOnDevice, s.copyOnCPU
	if toGPU {
		first, second = second, first
	}
	for row := 0; row < r.Count; row += count {
		for column := 0; column < r.Width; column += width {
			in := driver.Rows{Width: min(width, r.Width-column), Count: min(count, r.Count-row)}
			out := in
			in.Src, in.SrcPitch, in.Dst, in.DstPitch = r.Src+uintptr(row*r.SrcPitch+column), r.SrcPitch, pin.Addr, in.Width
			out.Dst, out.DstPitch, out.Src, out.SrcPitch = r.Dst+uintptr(row*r.DstPitch+column), r.DstPitch, pin.Addr, in.Width
			if err := first(in); err != nil {
				return err
			}
			if err := second(out); err != nil {
				return err
			}
		}
	}
	return nil
}
