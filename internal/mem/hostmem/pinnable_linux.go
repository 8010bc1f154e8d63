package hostmem

import (
	"errors"
	"os"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// AllocPinnable is Alloc for memory that a device will lock: aligned, in huge pages and on the NUMA node (-1 for
// any) where the system allows, and hidden from forked children. Size and align are multiples of the page size.
func AllocPinnable(size, align, node int) (uintptr, error) {
	if huge := hugeUnit(size); size >= huge && huge%align == 0 {
		align = huge // The kernel uses a huge page only where a whole aligned one fits.
	}
	mapped := size + align - os.Getpagesize()
	base, err := Alloc(mapped)
	if err != nil {
		return 0, err
	}
	addr := uintptr(bytesize.RoundUp(int(base), align))
	head := int(addr - base)
	// The margins cost only addresses, should the kernel refuse to split the mapping.
	if head > 0 {
		_ = free(base, head)
	}
	if tail := mapped - head - size; tail > 0 {
		_ = free(addr+uintptr(size), tail)
	}
	// These are hints: the memory is right without them.
	memory := driver.Bytes(addr, size)
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	if size >= HugePage {
		PreferHugePages(addr, size)
	}
	if node >= 0 && severalNodes() {
		preferNode(addr, size, node)
	}
	return addr, nil
}

// PreferHugePages is a hint for pages that have not been touched. Direct reads into huge pages can be several times
// as fast, since a disk takes only so many separate pieces of memory in a request.
func PreferHugePages(addr uintptr, size int) {
	_ = unix.Madvise(driver.Bytes(addr, size), unix.MADV_HUGEPAGE)
}

var severalNodes = sync.OnceValue(func() bool {
	online, _ := os.ReadFile("/sys/devices/system/node/online")
	return strings.ContainsAny(string(online), ",-")
})

func preferNode(addr uintptr, size, node int) {
	const policyPreferred = 1 // MPOL_PREFERRED
	mask := make([]uint64, node/64+1)
	mask[node/64] = 1 << (node % 64)
	// The kernel reads one bit fewer than it is told.
	bits := uintptr(len(mask)*64 + 1)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, addr, uintptr(size), policyPreferred, uintptr(unsafe.Pointer(&mask[0])), bits, 0)
}

// Unmapped reports whether the address is known to lie in no mapping of this process.
func Unmapped(addr uintptr) bool {
	_, _, errno := unix.Syscall(unix.SYS_MSYNC, addr&^uintptr(os.Getpagesize()-1), 1, unix.MS_ASYNC)
	return errors.Is(errno, unix.ENOMEM)
}
