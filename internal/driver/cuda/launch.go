package cuda

import (
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

const argAlign = 16

// argBuffer holds the values of a launch, on the heap, where they do not move. The driver reads as many arguments
// and bytes as the kernel declares, and an old one cannot tell us those, so there is room for it to read too much.
type argBuffer struct {
	values [driver.MaxArgBytes + driver.MaxArgs*argAlign]byte
	zeros  [driver.MaxArgBytes]byte
}

var argBuffers = sync.Pool{New: func() any { return new(argBuffer) }}

// AllowShared implements driver.Modules.
func (d *Device) AllowShared(f driver.Function, size int) error {
	return d.manage(func(c cu.Caller) cu.Status {
		return c.FuncSetAttribute(uintptr(f), cu.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int32(size))
	})
}

// Launch implements driver.Modules.
func (d *Device) Launch(s driver.Stream, l *driver.Launch) error {
	buf := argBuffers.Get().(*argBuffer)
	defer argBuffers.Put(buf)
	return d.submit(func(c cu.Caller) cu.Status {
		pointers := ffi.New[[driver.MaxArgs]uintptr](c.Frame)
		buf.fill(pointers, &l.Args)
		return c.LaunchKernel(uintptr(l.Function), uint32(l.Grid[0]), uint32(l.Grid[1]), uint32(l.Grid[2]),
			uint32(l.Block[0]), uint32(l.Block[1]), uint32(l.Block[2]), uint32(l.Shared), uintptr(s), &pointers[0], nil)
	})
}

func (b *argBuffer) fill(pointers *[driver.MaxArgs]uintptr, args *driver.Args) {
	used := 0
	for i := range args.Len() {
		pointers[i] = uintptr(unsafe.Pointer(&b.values[used]))
		used += (copy(b.values[used:], args.At(i)) + argAlign - 1) &^ (argAlign - 1)
	}
	for i := args.Len(); i < len(pointers); i++ {
		pointers[i] = uintptr(unsafe.Pointer(&b.zeros))
	}
}
