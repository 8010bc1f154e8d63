package ffi

import (
	"fmt"
	"runtime"
	"strings"

	"github.com/ebitengine/purego"
)

// Load opens a library by path, or by name on the system's search path.
func Load(name string) (Library, error) {
	// The loader keeps its error message per thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err == nil {
		return Library{handle}, nil
	}
	// The message starts with the file that is missing, which may instead be one that the library needs.
	if text := err.Error(); strings.Contains(text, name+": ") && strings.Contains(text, "No such file") {
		return Library{}, fmt.Errorf("%w: %s", ErrNotFound, name)
	}
	return Library{}, fmt.Errorf("load %s: %w", name, err)
}

// Symbol returns the address of a function, or 0 if the library has none of that name.
func (l Library) Symbol(name string) uintptr {
	addr, _ := purego.Dlsym(l.handle, name)
	return addr
}

func call(fn uintptr, args []uintptr) uintptr {
	result, _, _ := purego.SyscallN(fn, args...)
	return result
}
