package hostmem

import (
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// HugePage is the usual size of a transparent huge page, and the unit of large pinned regions.
const HugePage = 2 * bytesize.MiB

// systemHugePage is the kernel's own size: 512 MiB on Arm with pages of 64 KiB, as Grace is usually set up.
var systemHugePage = sync.OnceValue(func() int {
	text, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
	size, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(size, HugePage)
})

// hugeUnit is the size of the huge pages that a region can hold.
func hugeUnit(size int) int {
	if huge := systemHugePage(); size >= huge {
		return huge
	}
	return HugePage
}

// Touch faults in fresh memory. Clearing pages is most of the cost of pinning them, and it scales with cores.
func Touch(addr uintptr, size int) {
	const maxWorkers, minShare = 16, 2 * HugePage
	workers := max(1, min(runtime.GOMAXPROCS(0), maxWorkers, size/minShare))
	share := bytesize.RoundUp((size+workers-1)/workers, hugeUnit(size)) // Workers that share a page would each clear it.
	memory, page := driver.Bytes(addr, size), os.Getpagesize()
	var group sync.WaitGroup
	for start := 0; start < size; start += share {
		group.Go(func() {
			for i := start; i < min(start+share, size); i += page {
				memory[i] = 0
			}
		})
	}
	group.Wait()
}
