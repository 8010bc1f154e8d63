//go:build unix

package hostmem

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/driver"
)

func alloc(size int) (uintptr, error) {
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, flags)
	return uintptr(p), err
}

func free(addr uintptr, size int) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(driver.Bytes(addr, 1))), uintptr(size))
}

func isExhausted(err error) bool { return errors.Is(err, unix.ENOMEM) }
