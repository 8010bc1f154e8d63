package transfer

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// windowScratch is one worker's memory for the windows that get no slot. It is mapped when first needed, outside the Go
// heap, so that it can have huge pages and goes back to the system when the load ends.
type windowScratch struct {
	size int
	base uintptr
}

func (s *windowScratch) bytes(file *File) (_ []byte, err error) {
	fresh := s.base == 0
	if fresh {
		if s.base, err = hostmem.Alloc(s.size + hostmem.HugePage); err != nil {
			return nil, err
		}
	}
	addr := s.base + -s.base%hostmem.HugePage
	if fresh && file.Align > 0 {
		hostmem.PreferHugePages(addr, s.size)
	}
	return driver.Bytes(addr, s.size), nil
}

func (s *windowScratch) free() {
	if s.base != 0 {
		_ = hostmem.Free(s.base, s.size+hostmem.HugePage) // It cannot fail on a whole allocation.
	}
}
