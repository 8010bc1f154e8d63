package gdr

import (
	"errors"
	"fmt"
	"runtime"
	"structs"
	"unsafe"

	"github.com/gpumem/gpumem/hostmap/internal/fence"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// info is gdr_info_v2_t. The first version lacks the last field, which then stays 0.
type info struct {
	_           structs.HostLayout
	addr, size  uint64
	pageSize    uint32
	cycles      uint64
	cyclesPerMS uint32
	flags       uint32
	mappingType int32
}

const (
	flagMapped        = 1
	flagWriteCombined = 2
	typeDevice        = 3
)

// Mapping is GPU memory that the CPU can reach.
type Mapping struct {
	// Host is where the CPU sees the address that was given to Map.
	Host uintptr

	session       *Session
	handle, base  uintptr // each 0 once it has been undone
	size          int
	writeCombined bool
}

// Map pins and maps whole pages that lie within one allocation. Their device must be current.
func (s *Session) Map(addr uintptr, size int) (*Mapping, error) {
	calls.Lock()
	defer calls.Unlock()
	f := ffi.NewFrame()
	defer f.Release()
	handle := ffi.New[uintptr](f)
	if err := s.pin.call(f, s.handle, addr, uintptr(size), 0, 0, ffi.Addr(f, handle)); err != nil {
		return nil, fmt.Errorf("%w; the GPU needs GPUDirect RDMA, and room in its BAR1 (see nvidia-smi -q)", err)
	}
	s.users++
	m := &Mapping{session: s, handle: *handle, size: size}
	if err := m.mapPinned(f, addr); err != nil {
		return nil, errors.Join(err, m.undo(f))
	}
	return m, nil
}

func (m *Mapping) mapPinned(f *ffi.Frame, addr uintptr) error {
	s, base, got := m.session, ffi.New[uintptr](f), ffi.New[info](f)
	if err := s.mmap.call(f, s.handle, m.handle, ffi.Addr(f, base), uintptr(m.size)); err != nil {
		return err
	}
	m.base = *base
	if err := s.info.call(f, s.handle, m.handle, ffi.Addr(f, got)); err != nil {
		return err
	}
	switch {
	case got.flags&flagMapped == 0 || got.addr != uint64(addr) || got.size < uint64(m.size):
		// The module rounds the start down, so any other start would leave the end of our pages out.
		return fmt.Errorf("gdr_map was asked for %d bytes at %#x, and reports %d at %#x with flags %#x", m.size, addr, got.size, got.addr, got.flags)
	case got.mappingType == typeDevice:
		return driver.Unsupported("GDRCopy maps this GPU as I/O memory, where the unaligned accesses of a Go slice would fault")
	}
	m.Host, m.writeCombined = m.base, got.flags&flagWriteCombined != 0
	return nil
}

// Close unmaps and unpins. After an error, another call carries on.
func (m *Mapping) Close() error {
	calls.Lock()
	defer calls.Unlock()
	f := ffi.NewFrame()
	defer f.Release()
	return m.undo(f)
}

func (m *Mapping) undo(f *ffi.Frame) error {
	s, handle := m.session, m.handle
	if handle == 0 {
		return nil
	}
	if m.base != 0 {
		if err := s.unmap.call(f, s.handle, handle, m.base, uintptr(m.size)); err != nil {
			return err
		}
	}
	m.base, m.handle = 0, 0 // The library frees the handle even if unpinning fails.
	return errors.Join(s.unpin.call(f, s.handle, handle), s.unref(f))
}

// Write copies src to an address in the mapping, and fences.
func (m *Mapping) Write(dst uintptr, src []byte) error {
	if !m.writeCombined { // On x86 the library's copies abort for such a mapping.
		copy(driver.Bytes(dst, len(src)), src)
		fence.Full()
		return nil
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	return m.copy(m.session.copyTo, dst, pin(&pinner, src), len(src))
}

// Read fills dst from an address in the mapping.
func (m *Mapping) Read(dst []byte, src uintptr) error {
	if !m.writeCombined {
		copy(dst, driver.Bytes(src, len(dst)))
		return nil
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	return m.copy(m.session.copyFrom, pin(&pinner, dst), src, len(dst))
}

// pin keeps data, which must not be empty, from moving, and returns its address.
func pin(pinner *runtime.Pinner, data []byte) uintptr {
	pinner.Pin(&data[0])
	return uintptr(unsafe.Pointer(&data[0]))
}

func (m *Mapping) copy(fn function, dst, src uintptr, size int) error {
	f := ffi.NewFrame()
	defer f.Release()
	return fn.call(f, m.handle, dst, src, uintptr(size))
}
