// Package hostmem takes memory from the operating system, outside the Go heap.
package hostmem

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// Alloc returns zeroed, page-aligned memory. A page costs nothing until it is touched, except on Windows, which
// counts it against the paging file. A refusal for lack of memory wraps driver.ErrOutOfMemory.
func Alloc(size int) (uintptr, error) {
	if size <= 0 {
		return 0, fmt.Errorf("map %d bytes of host memory: the size must be positive", size)
	}
	addr, err := alloc(size)
	if isExhausted(err) {
		err = fmt.Errorf("%w: %w", driver.ErrOutOfMemory, err)
	}
	if err != nil {
		return 0, fmt.Errorf("map %d bytes of host memory: %w", size, err)
	}
	return addr, nil
}

// Free takes the result and the size of one allocation.
func Free(addr uintptr, size int) error {
	if err := free(addr, size); err != nil {
		return fmt.Errorf("unmap %d bytes of host memory at %#x: %w", size, addr, err)
	}
	return nil
}

// Total is the machine's memory in bytes, or this process's control group limit if that is lower. It is 0 when the
// system does not say.
func Total() int { return total() }
