//go:build !linux

package hostmem

import (
	"errors"
	"fmt"
)

// AllocPinnable needs Linux.
func AllocPinnable(_, _, _ int) (uintptr, error) {
	return 0, fmt.Errorf("%w: mapping host memory for pinning needs Linux", errors.ErrUnsupported)
}

// PreferHugePages is a hint that only Linux takes.
func PreferHugePages(uintptr, int) {}

// Unmapped reports whether the address is known to lie in no mapping, which only Linux tells.
func Unmapped(uintptr) bool { return false }
