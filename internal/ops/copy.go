package ops

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

var errOverlap = errors.New("the source and the destination overlap; copy through another buffer")

// CopyFrom queues a copy of all of src.
func CopyFrom(b core.Buffer, s *core.Stream, src core.Buffer) error {
	return copyFrom(b, s, src, func(to, from core.Ref) (driver.Rows, error) {
		if to.Size != from.Size {
			return driver.Rows{}, fmt.Errorf("the source has %d bytes and the destination %d", from.Size, to.Size)
		}
		return driver.Rows{Width: to.Size, Count: 1}, nil
	})
}

// CopyRowsFrom queues a copy of a rectangle. In rows, Dst and Src are offsets, and the caller has checked the bounds.
func CopyRowsFrom(b core.Buffer, s *core.Stream, src core.Buffer, rows driver.Rows) error {
	return copyFrom(b, s, src, func(core.Ref, core.Ref) (driver.Rows, error) { return rows, nil })
}

func copyFrom(b core.Buffer, s *core.Stream, src core.Buffer, plan func(to, from core.Ref) (driver.Rows, error)) error {
	if err := s.Check(); err != nil {
		return err
	}
	to, err := b.Acquire(s, core.Write)
	if err != nil {
		return fmt.Errorf("destination: %w", err)
	}
	defer to.Release()
	from, err := src.Acquire(s, core.Read)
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
	if err = CopyRows(s, to.Kind, from.Kind, rows); err == nil && s.ChecksRaces() {
		noteCopy(s, b, src, inViews)
	}
	return s.Device().CountCopy(core.DirectionOf(to.Kind, from.Kind), rows.Width*rows.Count, err)
}

// CopyRows queues a copy between acquired buffers of any kinds.
func CopyRows(s *core.Stream, dst, src driver.Kind, r driver.Rows) error {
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
		return core.ErrNeedsCPU
	case s.Capturing() && dst == driver.Pinned && src == driver.Pinned:
		return copyRowsByKernel(s, r)
	case dst == driver.GPU && src == driver.Host, dst == driver.Host && src == driver.GPU:
		return bounce(s, r, dst == driver.GPU)
	case dst == driver.Host, src == driver.Host, dst == driver.Pinned && src == driver.Pinned:
		// The driver would make these copies during the call, out of stream order.
		return copyOnCPU(s, r)
	}
	return copyOnDevice(s, r)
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

func copyOnDevice(s *core.Stream, r driver.Rows) error {
	handle, err := s.Timeline().Enter()
	if err != nil {
		return err
	}
	defer s.Timeline().Exit()
	if r.Count == 1 {
		return s.Device().Driver().Copy(handle, r.Dst, r.Src, r.Width)
	}
	return s.Device().Driver().CopyRows(handle, r)
}

func copyOnCPU(s *core.Stream, r driver.Rows) error {
	return s.QueueOnCPU(func() {
		for i := range r.Count {
			copy(driver.Bytes(r.Dst+uintptr(i*r.DstPitch), r.Width), driver.Bytes(r.Src+uintptr(i*r.SrcPitch), r.Width))
		}
	})
}
