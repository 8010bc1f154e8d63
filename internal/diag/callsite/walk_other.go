//go:build !linux || !amd64

package callsite

import "runtime"

func walk(stack *[maxFrames]uintptr, room int) int { return runtime.Callers(2, stack[:room]) }
