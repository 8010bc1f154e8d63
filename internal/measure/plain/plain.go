// Package plain makes the CUDA driver calls that a program without gpumem would, with nothing around them. It is what
// benchmarks compare against. The calling thread must have a context current.
package plain

import (
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// Driver is for one goroutine at a time.
type Driver struct {
	frame *ffi.Frame
	out   *uintptr

	toDevice, toHost, synchronize, alloc, free, hostAlloc, freeHost function
}

type function struct {
	name string
	addr uintptr
}

// Load finds the calls in the driver's library. One that is missing fails when it is made.
func Load(library string) (*Driver, error) {
	lib, err := ffi.Load(library)
	if err != nil {
		return nil, err
	}
	find := func(name string) function { return function{name, lib.Symbol(name)} }
	frame := ffi.NewFrame()
	return &Driver{
		frame: frame, out: ffi.New[uintptr](frame),
		toDevice: find("cuMemcpyHtoDAsync_v2"), toHost: find("cuMemcpyDtoHAsync_v2"), synchronize: find("cuStreamSynchronize"),
		alloc: find("cuMemAlloc_v2"), free: find("cuMemFree_v2"), hostAlloc: find("cuMemHostAlloc"), freeHost: find("cuMemFreeHost"),
	}, nil
}

func (d *Driver) call(f function, args ...uintptr) error {
	result := cu.Missing
	if f.addr != 0 {
		result = cu.Result(d.frame.Call(f.addr, args...))
	}
	if result != cu.SUCCESS {
		return &cu.Error{Func: f.name, Result: result}
	}
	return nil
}

// Upload copies host memory to the device, and waits.
func (d *Driver) Upload(stream, dst, src uintptr, size int) error {
	return d.copyAndWait(d.toDevice, stream, dst, src, size)
}

// Download copies device memory to the host, and waits.
func (d *Driver) Download(stream, dst, src uintptr, size int) error {
	return d.copyAndWait(d.toHost, stream, dst, src, size)
}

func (d *Driver) copyAndWait(f function, stream, dst, src uintptr, size int) error {
	if err := d.call(f, dst, src, uintptr(size), stream); err != nil {
		return err
	}
	return d.call(d.synchronize, stream)
}

// AllocAndFree takes device memory and gives it back.
func (d *Driver) AllocAndFree(size int) error {
	if err := d.call(d.alloc, ffi.Addr(d.frame, d.out), uintptr(size)); err != nil {
		return err
	}
	return d.call(d.free, *d.out)
}

// Pin allocates pinned memory.
func (d *Driver) Pin(size int) (uintptr, error) {
	err := d.call(d.hostAlloc, ffi.Addr(d.frame, d.out), uintptr(size), 0)
	return *d.out, err
}

// Unpin frees the result of Pin.
func (d *Driver) Unpin(addr uintptr) error { return d.call(d.freeHost, addr) }
