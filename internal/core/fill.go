package core

import (
	"encoding/binary"
	"math"

	"github.com/gpumem/gpumem/internal/driver"
)

// Fill queues writing the low width bytes of value over and over. The width is 1, 2, 4 or 8, and b's address and
// length are multiples of it.
func (b Buffer) Fill(s *Stream, value uint64, width int) error {
	pin, err := b.Acquire(s, Write)
	if err != nil {
		return err
	}
	defer pin.Release()
	if s.races != nil {
		s.NoteWhole("fill", b, Write)
	}
	switch {
	case pin.Size == 0:
		return nil
	case pin.Kind == driver.Pinned && s.Capturing():
		return s.fillByKernel(pin, value, width)
	case pin.Kind == driver.Host || pin.Kind == driver.Pinned:
		data := pin.Bytes()
		return s.QueueOnCPU(func() { fillBytes(data, value, width) })
	case width == 8 && value>>32 != value&math.MaxUint32:
		return s.fillWide(pin, value)
	}
	width = min(width, 4)
	return s.timeline.Queue(func(handle driver.Stream) error {
		return s.dev.drv.Fill(handle, pin.Addr, uint32(value), width, pin.Size/width) //nolint:gosec // The low bytes are meant.
	})
}

func fillBytes(data []byte, value uint64, width int) {
	filled := copy(data, binary.LittleEndian.AppendUint64(nil, value)[:width])
	for filled < len(data) {
		filled += copy(data[filled:], data[:filled])
	}
}

// fillWide writes one element and doubles it, since the driver fills with at most four bytes.
func (s *Stream) fillWide(pin Ref, value uint64) error {
	return s.timeline.Queue(func(handle driver.Stream) error {
		drv := s.dev.drv
		err := drv.Fill(handle, pin.Addr, uint32(value), 4, 1) //nolint:gosec // The low bytes are meant.
		if err == nil {
			err = drv.Fill(handle, pin.Addr+4, uint32(value>>32), 4, 1)
		}
		for filled := 8; filled < pin.Size && err == nil; filled *= 2 {
			err = drv.Copy(handle, pin.Addr+uintptr(filled), pin.Addr, min(filled, pin.Size-filled))
		}
		return err
	})
}

// Clear zeroes a buffer that has just been allocated, on s or with no stream.
func (b Buffer) Clear(s *Stream) error {
	if b.Kind() == driver.GPU {
		return b.Fill(s, 0, 1)
	}
	// No work is queued on new memory that the CPU can touch, and its user may write to it at once.
	data, err := b.Bytes()
	clear(data)
	return err
}
