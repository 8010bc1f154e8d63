package cu

import (
	"runtime"
	"unsafe"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// IpcOpenMemHandle calls PFN_cuIpcOpenMemHandle_v11000, which takes its handle by value.
func (c Caller) IpcOpenMemHandle(pdptr *uintptr, handle IpcMemHandle, flags uint32) Status {
	out, copied := ffi.Addr(c.Frame, pdptr), ffi.Put(c.Frame, handle)
	if runtime.GOARCH != "amd64" {
		// On arm64 a large struct travels as the address of a copy.
		return c.call(FnIpcOpenMemHandle, out, ffi.Addr(c.Frame, copied), uintptr(flags))
	}
	// On amd64 it takes no register and lies on the stack, which is where the seventh and later arguments go.
	w := (*[8]uintptr)(unsafe.Pointer(copied))
	return c.call(FnIpcOpenMemHandle, out, uintptr(flags), 0, 0, 0, 0, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7])
}
