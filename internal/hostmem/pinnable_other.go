//go:build !linux

package hostmem

import (
	"errors"
	"fmt"
)

// AllocPinnable needs Linux.
func AllocPinnable(_, _, _ int) (uintptr, error) {
	return 0, fmt.Errorf("map host memory for pinning: %w", errors.ErrUnsupported)
}

// Unmapped reports whether the address is known to lie in no mapping, which only Linux tells.
func Unmapped(uintptr) bool { return false }
