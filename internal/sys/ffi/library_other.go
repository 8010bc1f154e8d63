//go:build !linux

package ffi

import (
	"errors"
	"fmt"
	"runtime"
)

// Load needs Linux.
func Load(name string) (Library, error) {
	return Library{}, fmt.Errorf("%w: loading %s needs Linux, and this is %s", errors.ErrUnsupported, name, runtime.GOOS)
}

// Symbol finds nothing, since no library can be loaded.
func (l Library) Symbol(string) uintptr { return 0 }

func call(uintptr, []uintptr) uintptr { panic("ffi: call without a library") }
