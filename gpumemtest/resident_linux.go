package gpumemtest

import (
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// forEachResident visits the parts of a range that already take up memory, a page at a time.
func forEachResident(addr uintptr, size int, visit func(addr uintptr, size int)) {
	if !knowsResidency() {
		return
	}
	page, end := uintptr(os.Getpagesize()), addr+uintptr(size)
	var answers [4096]byte
	for at := addr &^ (page - 1); at < end; {
		pages := answers[:min(uintptr(len(answers)), (end-at+page-1)/page)]
		if !askResidency(at, pages) {
			return
		}
		for _, answer := range pages {
			if start := max(at, addr); answer&1 != 0 {
				visit(start, int(min(at+page, end)-start))
			}
			at += page
		}
	}
}

func askResidency(addr uintptr, pages []byte) (answered bool) {
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, addr, uintptr(len(pages)*os.Getpagesize()), uintptr(unsafe.Pointer(&pages[0])))
	return errno == 0
}

// knowsResidency is false in a sandbox that calls every page resident.
var knowsResidency = sync.OnceValue(func() bool {
	addr, err := hostmem.Alloc(os.Getpagesize())
	if err != nil {
		return false
	}
	defer hostmem.Free(addr, os.Getpagesize()) //nolint:errcheck // At worst one untouched page stays mapped.
	var untouched [1]byte
	return askResidency(addr, untouched[:]) && untouched[0]&1 == 0
})
