package driver

import "github.com/gpumem/gpumem/internal/sys/shm"

// RunWordOps performs the operations on the CPU, on the words at base. It gives up if the device is lost.
func RunWordOps(base uintptr, ops []WordOp, latch *Latch) {
	lost := func() bool { return latch.Err() != nil }
	for _, op := range ops {
		if word := shm.CounterAt(base + uintptr(op.Offset)); !op.Wait {
			word.Store(op.Value)
		} else if !word.Await(op.Value, lost) {
			return
		}
	}
}
