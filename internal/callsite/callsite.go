// Package callsite turns the stack of an allocation into the frames that a user cares about.
package callsite

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"unsafe"
)

// Unknown names the site of a block that has no stack.
const Unknown = "(allocated before observing began)"

type marker struct{}

var module = strings.TrimSuffix(reflect.TypeFor[marker]().PkgPath(), "/internal/callsite")

// Key is a map key for a stack. It shares the stack's memory, so the stack must not change.
func Key(stack []uintptr) string {
	return unsafe.String((*byte)(unsafe.Pointer(unsafe.SliceData(stack))), len(stack)*int(unsafe.Sizeof(uintptr(0))))
}

// Frames resolves a result of runtime.Callers, innermost first, from the first frame outside this library. On a
// goroutine of the library's own, it starts with the first frame outside the library's internal packages.
func Frames(stack []uintptr) []runtime.Frame {
	var frames []runtime.Frame
	for iter, more := runtime.CallersFrames(stack), len(stack) > 0; more; {
		var frame runtime.Frame
		if frame, more = iter.Next(); frame.Function != "runtime.goexit" {
			frames = append(frames, frame)
		}
	}
	first := slices.IndexFunc(frames, func(f runtime.Frame) bool { return !inLibrary(f) })
	if first < 0 {
		first = slices.IndexFunc(frames, func(f runtime.Frame) bool { return !strings.HasPrefix(f.Function, module+"/internal/") })
	}
	return frames[max(first, 0):]
}

func inLibrary(f runtime.Frame) bool {
	rest, ours := strings.CutPrefix(f.Function, module)
	return ours && strings.IndexAny(rest, "./") == 0 && !strings.HasSuffix(f.File, "_test.go")
}

// Describe names the first of some frames, as in "main.load (load.go:12)".
func Describe(frames []runtime.Frame) string {
	if len(frames) == 0 {
		return Unknown
	}
	return fmt.Sprintf("%s (%s:%d)", path.Base(frames[0].Function), path.Base(frames[0].File), frames[0].Line)
}
