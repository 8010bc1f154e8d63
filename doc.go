// Package gpumem holds, moves and shares GPU memory, with no cgo and no CUDA toolkit. Where there is no GPU, the
// same program runs on host memory.
//
// [Open] gives a [Device]. Its [Stream]s run work in order, and its [Allocator]s hand out [Buffer]s of bytes and
// [Tensor]s of elements. [Upload] and [Download] move Go slices, and [Buffer.Ptr] gives an address to other CUDA code.
//
// # Ownership
//
// Whoever allocates calls Free; the garbage collector frees nothing. Buffers and tensors are small values that are
// checked at each use, so a second Free or a stale view is an error rather than corruption. Free never waits: every
// operation notes its stream, and memory is reused only after the work that was queued on those streams.
//
// The results of [Buffer.Ptr], [Buffer.Bytes] and [Values] are not checked. They expire at Free, at a Resize that
// moves the memory, and at [Allocator.Sleep]; [Buffer.Hold] prevents all three.
//
// # Concurrency
//
// Any goroutine may call anything, and none needs to lock its thread or set a CUDA context. Calls that wait take a
// context; cancelling it ends the wait, not the work.
package gpumem
