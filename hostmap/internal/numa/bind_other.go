//go:build !linux

package numa

import "github.com/gpumem/gpumem/internal/driver"

// Place needs Linux.
func Place(uintptr, int, int) error {
	return driver.Unsupported("binding memory to a NUMA node needs Linux")
}
