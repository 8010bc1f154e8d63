package hostmem

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
)

func TestAllocIsZeroedAndWritable(t *testing.T) {
	const size = 5*HugePage + 1
	addr, err := Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	Touch(addr, size)
	memory := driver.Bytes(addr, size)
	if memory[size-1]++; memory[0] != 0 || memory[size-1] != 1 {
		t.Errorf("the ends hold %d and %d, want 0 and 1", memory[0], memory[size-1])
	}
	if err := Free(addr, size); err != nil {
		t.Error(err)
	}
}

func TestBadSizes(t *testing.T) {
	for size, exhausted := range map[int]bool{0: false, -1: false, 1 << 60: true} {
		if _, err := Alloc(size); err == nil || errors.Is(err, driver.ErrOutOfMemory) != exhausted {
			t.Errorf("Alloc(%d) = %v", size, err)
		}
	}
}
