// Package gdr binds GDRCopy's libgdrapi, which maps GPU memory into the CPU's addresses.
package gdr

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// PageSize is the unit in which GPU memory is pinned.
const PageSize = 64 << 10

// calls is held through every library call but the copies. The library has no locks, and has process-wide state.
var calls sync.Mutex

type function struct {
	name string
	addr uintptr
}

// call is for a function that returns an errno.
func (fn function) call(f *ffi.Frame, args ...uintptr) error {
	result := int32(f.Call(fn.addr, args...))
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", fn.name, syscall.Errno(max(result, -result)))
}

// Session is a connection to the kernel module or the driver. It lasts until it and all its mappings have been closed.
type Session struct {
	handle uintptr
	users  int // under calls

	open, close, pin, unpin, mmap, unmap, info, libraryVersion, moduleVersion, attribute, copyTo, copyFrom function
}

// Open loads the library at path or, given "", the system's. An error that lies in the installation wraps
// errors.ErrUnsupported.
func Open(path string) (*Session, error) {
	s := &Session{users: 1}
	if err := s.load(path); err != nil {
		return nil, err
	}
	calls.Lock()
	defer calls.Unlock()
	f := ffi.NewFrame()
	defer f.Release()
	v := ffi.New[version](f)
	f.Call(s.libraryVersion.addr, ffi.Addr(f, &v.major), ffi.Addr(f, &v.minor))
	if err := v.check("libgdrapi"); err != nil {
		return nil, err
	}
	if s.handle = f.Call(s.open.addr); s.handle == 0 {
		return nil, driver.Unsupported("libgdrapi cannot open /dev/gdrdrv; load the gdrdrv module, and pass that device into the container")
	}
	if err := s.checkModule(f, *v); err != nil {
		return nil, errors.Join(err, s.unref(f))
	}
	return s, nil
}

// checkModule checks the kernel module's version. It skips that if the library maps through the driver's dma-buf, where
// asking for the version would abort the process.
func (s *Session) checkModule(f *ffi.Frame, library version) error {
	if library.atLeast(2, 6) {
		const usingDMABuf = 3
		using := ffi.New[int32](f)
		if s.attribute.addr == 0 {
			return driver.Unsupported("libgdrapi has no " + s.attribute.name)
		}
		if err := s.attribute.call(f, s.handle, usingDMABuf, ffi.Addr(f, using)); err != nil || *using != 0 {
			return err
		}
	}
	v := ffi.New[version](f)
	if err := s.moduleVersion.call(f, s.handle, ffi.Addr(f, &v.major), ffi.Addr(f, &v.minor)); err != nil {
		return err
	}
	return v.check("the gdrdrv module")
}

type version struct{ major, minor int32 }

func (v version) atLeast(major, minor int32) bool {
	return v.major > major || v.major == major && v.minor >= minor
}

func (v version) check(what string) error {
	if v.atLeast(2, 1) {
		return nil
	}
	return driver.Unsupported(fmt.Sprintf("%s is version %d.%d; install GDRCopy 2.1 or newer", what, v.major, v.minor))
}

func find(path string) (lib ffi.Library, err error) {
	if path != "" {
		return ffi.Load(path)
	}
	if lib, err = ffi.Load("libgdrapi.so.2"); errors.Is(err, ffi.ErrNotFound) {
		return ffi.Load("libgdrapi.so")
	}
	return lib, err
}

func (s *Session) load(path string) error {
	lib, err := find(path)
	if errors.Is(err, ffi.ErrNotFound) {
		return driver.Unsupported(err.Error() + "; install GDRCopy 2.1 or newer")
	} else if err != nil {
		return driver.Unsupported(err.Error())
	}
	s.attribute = function{"gdr_get_attribute", lib.Symbol("gdr_get_attribute")} // Older releases lack it.
	info := "gdr_get_info_v2"
	if lib.Symbol(info) == 0 {
		info = "gdr_get_info"
	}
	for _, want := range []struct {
		fn   *function
		name string
	}{
		{&s.open, "gdr_open"}, {&s.close, "gdr_close"}, {&s.pin, "gdr_pin_buffer"}, {&s.unpin, "gdr_unpin_buffer"},
		{&s.mmap, "gdr_map"}, {&s.unmap, "gdr_unmap"}, {&s.info, info},
		{&s.libraryVersion, "gdr_runtime_get_version"}, {&s.moduleVersion, "gdr_driver_get_version"},
		{&s.copyTo, "gdr_copy_to_mapping"}, {&s.copyFrom, "gdr_copy_from_mapping"},
	} {
		if *want.fn = (function{want.name, lib.Symbol(want.name)}); want.fn.addr == 0 {
			return driver.Unsupported("libgdrapi has no " + want.name + "; install GDRCopy 2.1 or newer")
		}
	}
	return nil
}

// Close is called once.
func (s *Session) Close() error {
	calls.Lock()
	defer calls.Unlock()
	f := ffi.NewFrame()
	defer f.Release()
	return s.unref(f)
}

func (s *Session) unref(f *ffi.Frame) error {
	if s.users--; s.users > 0 {
		return nil
	}
	return s.close.call(f, s.handle)
}
