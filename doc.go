// Package gpumem holds, moves and shares GPU memory, with no cgo and no CUDA toolkit. Where there is no GPU, the
// same program runs on host memory.
//
// [Open] gives a [Device]. A [Stream] runs work on it in order, and an [Allocator] hands out its memory, as a [Buffer]
// of bytes or a [Tensor] of elements. [Upload] and [Download] move Go slices, and [Buffer.Ptr] gives an address to
// other CUDA code.
//
// A server gives each use of memory an allocator of its own ([Device.NewAllocator]) with a limit or a shared [Budget].
// [Allocator.AllocWait] turns that limit into back-pressure, [WithMaxSize] lets a cache grow in place, and
// [Allocator.Sleep] hands a model's memory to another. Package safetensors loads weights, and package gpumemtest finds
// leaks and stream races.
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
//
// # Errors
//
// Misuse, such as a nil or zero handle, gives an error rather than a panic. Test errors with [errors.Is], against this
// package's Err values, [errors.ErrUnsupported] and the context's errors. Their text may change.
//
// # Compatibility
//
// Structs may gain fields, so write their literals with field names. Enumerations may gain values. The results of
// String methods are for people and may change, except for the names of a [Kind] or a [Strategy].
package gpumem
