package ops

import (
	"encoding/binary"
	"math"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Fill queues writing the low width bytes of value over and over. The width is 1, 2, 4 or 8, and b's address and
// length are multiples of it.
func Fill(b core.Buffer, s *core.Stream, value uint64, width int) error {
	ref, err := b.Acquire(s, core.Write)
	if err != nil {
		return err
	}
	defer ref.Release()
	if s.ChecksRaces() {
		s.NoteWhole("fill", b, core.Write)
	}
	switch {
	case ref.Size == 0:
		return nil
	case ref.Kind == driver.Pinned && s.Capturing():
		return fillByKernel(s, ref, value, width)
	case ref.Kind == driver.Host || ref.Kind == driver.Pinned:
		data := ref.Bytes()
		return s.QueueOnCPU(func() { fillBytes(data, value, width) })
	case width == 8 && value>>32 != value&math.MaxUint32:
		return fillWide(s, ref, value)
	}
	width = min(width, 4)
	return s.Timeline().Queue(func(handle driver.Stream) error {
		return s.Device().Driver().Fill(handle, ref.Addr, uint32(value), width, ref.Size/width) //nolint:gosec // The low bytes are meant.
	})
}

func fillBytes(data []byte, value uint64, width int) {
	filled := copy(data, binary.LittleEndian.AppendUint64(nil, value)[:width])
	for filled < len(data) {
		filled += copy(data[filled:], data[:filled])
	}
}

// fillWide writes one element and doubles it, since the driver fills with at most four bytes.
func fillWide(s *core.Stream, ref core.Ref, value uint64) error {
	return s.Timeline().Queue(func(handle driver.Stream) error {
		drv := s.Device().Driver()
		err := drv.Fill(handle, ref.Addr, uint32(value), 4, 1) //nolint:gosec // The low bytes are meant.
		if err == nil {
			err = drv.Fill(handle, ref.Addr+4, uint32(value>>32), 4, 1)
		}
		for filled := 8; filled < ref.Size && err == nil; filled *= 2 {
			err = drv.Copy(handle, ref.Addr+uintptr(filled), ref.Addr, min(filled, ref.Size-filled))
		}
		return err
	})
}

// Clear zeroes a buffer that has just been allocated, on s or with no stream.
func Clear(b core.Buffer, s *core.Stream) error {
	if b.Kind() == driver.GPU {
		return Fill(b, s, 0, 1)
	}
	// No work is queued on new memory that the CPU can touch, and its user may write to it at once.
	addr, err := b.Addr() // Bytes would make it count as in use for longer.
	if err == nil {
		clear(driver.Bytes(addr, b.Len()))
	}
	return err
}
