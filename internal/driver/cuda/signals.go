package cuda

import (
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
)

// signal is the words in pinned memory by which a stream and a goroutine take turns. Each counts functions and may
// wrap: the CPU only tests them for equality, and the GPU's comparison is cyclic. All three are equal at rest.
type signal struct {
	reached  atomic.Uint32 // by the GPU: the work before function n has finished
	released atomic.Uint32 // by the CPU: function n has returned
	passed   atomic.Uint32 // by the GPU: it has stopped reading released for function n
	_        [52]byte      // a cache line to each stream
}

const signalSize = int(unsafe.Sizeof(signal{}))

func signalsAt(addr uintptr, count int) []signal {
	return unsafe.Slice((*signal)(unsafe.Pointer(&driver.Bytes(addr, count*signalSize)[0])), count)
}

// streamOps is what a stream does for function n: report that it has arrived, wait for the release, and report that it
// has passed.
func (s *signal) streamOps(n uint32) [3]cu.StreamBatchMemOpParams {
	wait := memOp(cu.STREAM_MEM_OP_WAIT_VALUE_32, &s.released, n)
	wait.WaitValue.Flags = cu.STREAM_WAIT_VALUE_GEQ
	return [...]cu.StreamBatchMemOpParams{writeOp(&s.reached, n), wait, writeOp(&s.passed, n)}
}

// writeOp stores a value once the stream's earlier writes are visible.
func writeOp(word *atomic.Uint32, value uint32) cu.StreamBatchMemOpParams {
	return memOp(cu.STREAM_MEM_OP_WRITE_VALUE_32, word, value)
}

func memOp(operation int32, word *atomic.Uint32, value uint32) (op cu.StreamBatchMemOpParams) {
	op.WaitValue.Operation = operation
	op.WaitValue.Address = uintptr(unsafe.Pointer(word))
	op.WaitValue.Value64 = uint64(value)
	return op
}
