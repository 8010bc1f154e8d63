package callsite

// walk follows frame pointers, which is many times as fast as runtime.Callers.
//
//go:noescape
func walk(stack *[maxFrames]uintptr, room int) int
