package gpumem

import (
	"unsafe"

	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Copy is one copy of a batch. Its buffers have the same length. It will not gain fields.
type Copy struct{ Dst, Src Buffer }

// This compiles only while a Copy is as large as the ops.Copy that CopyBatch reads it as.
var _ [unsafe.Sizeof(ops.Copy{})]byte = [unsafe.Sizeof(Copy{})]byte{}

// CopyBatch queues many copies, of any sizes, alignments and kinds, for far less than the cost of a CopyFrom each.
// It does not keep the slice.
//
// The copies run in no particular order. So a batch is refused if a destination overlaps another, or any source;
// sources may overlap, and a copy of a buffer onto itself is left out. Nothing is queued unless every copy passes
// its checks.
//
// A short batch of long copies to or from the GPU goes to its copy engines. Others use a kernel, which is loaded at its
// first use. See [Device.Preload].
func (s *Stream) CopyBatch(copies []Copy) error { return s.CopyBatchWith(copies) }

// CopyBatchWith is [Stream.CopyBatch] with options.
func (s *Stream) CopyBatchWith(copies []Copy, opts ...CopyOption) error {
	list := unsafe.Slice((*ops.Copy)(unsafe.Pointer(unsafe.SliceData(copies))), len(copies))
	return fail("copy batch", ops.CopyBatch(s.core(), list, callargs.Apply(copySettings{}, opts).enginesOnly))
}

// CopyOption is a setting of [Stream.CopyBatchWith] and [Stream.CopyRows].
type CopyOption func(*copySettings)

type copySettings struct{ enginesOnly bool }

// WithCopyEngines leaves every copy to the driver, and launches no kernel of gpumem's. Copies to and from the GPU then
// run while other kernels fill it, but each takes the CPU up to a few microseconds. For copies within the GPU, the
// driver may use kernels of its own.
func WithCopyEngines() CopyOption { return func(s *copySettings) { s.enginesOnly = true } }
