package gpumem

import (
	"unsafe"

	"github.com/gpumem/gpumem/internal/ops"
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
// The first batch on a GPU loads a kernel. See [Device.Preload].
func (s *Stream) CopyBatch(copies []Copy) error {
	list := unsafe.Slice((*ops.Copy)(unsafe.Pointer(unsafe.SliceData(copies))), len(copies))
	return fail("copy batch", ops.CopyBatch(s.core(), list))
}
