package share

import (
	"context"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// IPCHandle names GPU memory by CUDA's legacy IPC, which Triton and CuPy understand.
type IPCHandle struct {
	// Handle is the cudaIpcMemHandle_t of the whole allocation.
	Handle [64]byte
	// Offset and Size place the buffer in it, in bytes.
	Offset, Size int

	_ struct{}
}

// ExportIPC names a buffer or a view from a [gpumem.Direct] allocator, once the work queued on it has finished. It
// holds the memory until release is called, which must be after every other process has closed the handle.
//
// Whoever has the handle can read and write the whole allocation and, below 2 MiB, its neighbours.
func ExportIPC(ctx context.Context, b gpumem.Buffer) (h IPCHandle, release func(), err error) {
	const op = "export an IPC handle"
	if err := callargs.CheckContext(ctx); err != nil {
		return h, nil, fail(err, op)
	}
	if dev := b.Device(); dev != nil {
		if err := dev.Require(gpumem.FeatureLegacyIPC); err != nil {
			return h, nil, fail(err, op)
		}
	}
	handle, offset, release, err := core.Handle(b).Buffer().ExportIPC(ctx)
	if err != nil {
		return h, nil, fail(err, op)
	}
	return IPCHandle{Handle: handle, Offset: offset, Size: b.Len()}, release, nil
}

// OpenIPC maps another process's memory, which that process must keep until the result has been freed and its work
// has finished. The Free closes the handle.
func OpenIPC(dev *gpumem.Device, h IPCHandle) (gpumem.Buffer, error) {
	const op = "open an IPC handle"
	if err := dev.Require(gpumem.FeatureLegacyIPC); err != nil {
		return gpumem.Buffer{}, fail(err, op)
	}
	b, err := ops.OpenIPC((*core.Device)(dev), h.Handle, h.Offset, h.Size)
	return gpumem.Buffer(b.Handle()), fail(err, op)
}
