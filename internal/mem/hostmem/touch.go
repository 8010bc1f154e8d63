package hostmem

import (
	"os"
	"runtime"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// HugePage is the size of a transparent huge page.
const HugePage = 2 * bytesize.MiB

// Touch faults in fresh memory. Clearing pages is most of the cost of pinning them, and it scales with cores.
func Touch(addr uintptr, size int) {
	const maxWorkers, minShare = 16, 2 * HugePage
	workers := max(1, min(runtime.GOMAXPROCS(0), maxWorkers, size/minShare))
	share := bytesize.RoundUp((size+workers-1)/workers, HugePage)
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
