//go:build !linux

package ffi

import (
	"errors"
	"fmt"
	"runtime"
)

// Load needs Linux.
func Load(name string) (Library, error) {
	return Library{}, fmt.Errorf("load %s on %s: %w", name, runtime.GOOS, errors.ErrUnsupported)
}

// Symbol finds nothing, since no library can be loaded.
func (l Library) Symbol(string) uintptr { return 0 }

func call(uintptr, []uintptr) uintptr { panic("ffi: call without a library") }
