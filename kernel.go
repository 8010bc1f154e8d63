package gpumem

import (
	"cmp"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
)

// Module is compiled code on a GPU, with any number of kernels.
type Module ops.Module

// Kernel is a function of a [Module], valid until that is closed.
type Kernel ops.Kernel

// LoadModule loads the contents of a PTX, cubin or fatbin file, and does not keep the slice. A compile error carries
// the driver's log. It needs [FeatureKernels], which the host device lacks.
//
// CUDA may wait for all the work on the device in LoadModule and [Module.Kernel], so call them before queueing work
// that waits for the caller.
func (d *Device) LoadModule(image []byte) (*Module, error) {
	m, err := ops.LoadModule(d.core(), image)
	return (*Module)(m), fail("load module", err)
}

// Preload loads the library's own kernels, which [Stream.CopyBatch], [Stream.CopyRows] and a model's load that converts
// otherwise do when they first need them. Loading takes time, and may wait for all the work on the device: if a stream is
// waiting for the caller by then, such as in a function given to [Stream.Run], that is a deadlock.
func (d *Device) Preload() error {
	return fail("preload kernels", ops.LoadBuiltin(d.core(), kernels.Lazy()...))
}

// Kernel finds a kernel by its name in the image, which is mangled unless it was declared extern "C".
func (m *Module) Kernel(name string) (*Kernel, error) {
	k, err := (*ops.Module)(m).Kernel(name)
	if err != nil {
		return nil, fail(fmt.Sprintf("find kernel %q", name), err)
	}
	return (*Kernel)(k), nil
}

// Close returns without waiting. Launches that are queued still run, and later ones fail with [ErrClosed]. Closing
// again does nothing, and a device closes the modules that are left.
func (m *Module) Close() error {
	(*ops.Module)(m).Close()
	return nil
}

// Name is the name by which the kernel was found.
func (k *Kernel) Name() string { return (*ops.Kernel)(k).Name() }

// Dim3 is the extents of a grid or a block. X is at least 1; a Y or Z that is 0 counts as 1. It will not gain fields.
type Dim3 struct{ X, Y, Z int }

func (d Dim3) extents() [3]int { return [3]int{d.X, cmp.Or(d.Y, 1), cmp.Or(d.Z, 1)} }

// LaunchConfig is the threads of a launch.
type LaunchConfig struct {
	// Grid counts blocks, and Block the threads in each.
	Grid, Block Dim3
	// SharedMemory is the bytes of dynamic shared memory for each block, up to all that the GPU has.
	SharedMemory int

	_ [0]func()
}

// Launch queues a run of k. Each argument is one of:
//
//   - a [Buffer] or a [Tensor], of any kind but [Host], for a pointer. It is checked, and may be freed as soon as
//     Launch returns. Nothing stops a kernel from writing one that is read-only.
//   - a bool, a number of a stated size such as int32 or float32, or an element such as [dtype.F16].
//   - a uintptr, for an address that is not checked; 0 is a null pointer.
//   - a struct or an array of such numbers, by value, with Go's layout.
//
// With a driver for CUDA 12.4 or newer, the count and the sizes of the arguments are checked against the kernel's.
func (s *Stream) Launch(k *Kernel, cfg LaunchConfig, args ...any) error {
	shape := driver.Shape{Grid: cfg.Grid.extents(), Block: cfg.Block.extents(), Shared: cfg.SharedMemory}
	err := ops.Launch(s.core(), (*ops.Kernel)(k), shape, func(list *ops.Arguments) error {
		for i, arg := range args {
			if err := addArgument(list, arg); err != nil {
				return fmt.Errorf("argument %d: %w", i, err)
			}
		}
		return nil
	})
	if err != nil {
		return fail(fmt.Sprintf("launch %q", k.Name()), err)
	}
	return nil
}
