package kernels

import (
	_ "embed" // for the PTX
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
)

//go:embed copy.ptx
var copyPTX string

// CopyBatch takes the address of a table of Ranges, each of at most MaxRange bytes, and their count.
var CopyBatch = (&source{"copy", copyPTX}).define("copy_batch", 2, func(args *driver.Args) {
	CopyOnCPU(Table(uintptr(args.Word(0)), int(args.Word(1))))
})

// Range is one copy.
type Range struct {
	Dst, Src uintptr
	Size     int
}

const (
	// RangeSize is the bytes of a table's entry.
	RangeSize = int(unsafe.Sizeof(Range{}))
	// MaxRange is as much as one warp copies without holding up the launch.
	MaxRange = 16 << 10
)

// CopyBatchShape covers a table of count entries.
func CopyBatchShape(count int) driver.Shape {
	const lanes, warps = 32, 8
	return driver.Line((count+warps-1)/warps, lanes*warps)
}

// Table views count entries of aligned memory that the CPU can reach.
func Table(addr uintptr, count int) []Range {
	return unsafe.Slice((*Range)(unsafe.Pointer(unsafe.SliceData(driver.Bytes(addr, count*RangeSize)))), count)
}

// CopyOnCPU makes the copies now.
func CopyOnCPU(ranges []Range) {
	for _, r := range ranges {
		copy(driver.Bytes(r.Dst, r.Size), driver.Bytes(r.Src, r.Size))
	}
}
