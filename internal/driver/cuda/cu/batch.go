package cu

import (
	"runtime"
	"unsafe"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// MemcpyBatchAsyncOf is MemcpyBatchAsync for lists that do not fit the frame, and whose copies all have the same
// attributes. The lists are on the heap, where they do not move.
func (c Caller) MemcpyBatchAsyncOf(dsts, srcs []uintptr, sizes []int, attributes *MemcpyAttributes, first, failed *int, stream uintptr) Status {
	status := c.call(FnMemcpyBatchAsync, startOf(dsts), startOf(srcs), startOf(sizes), uintptr(len(sizes)),
		ffi.Addr(c.Frame, attributes), ffi.Addr(c.Frame, first), 1, ffi.Addr(c.Frame, failed), stream)
	runtime.KeepAlive(dsts)
	runtime.KeepAlive(srcs)
	runtime.KeepAlive(sizes)
	return status
}

func startOf[T any](list []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(list))) }
