package kernels

import (
	_ "embed" // for the PTX
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
)

//go:embed rows.ptx
var rowsPTX string

const rowArgs = 7

// CopyRows takes the Args of a Rows.
var CopyRows = (&source{"rows", rowsPTX}).define("copy_rows", rowArgs, func(args *driver.Args) {
	side := func(i int) RowSide { return RowSide{uintptr(args.Word(i)), uintptr(args.Word(i + 1))} }
	Rows{side(0), side(2), int(args.Word(4)), int(args.Word(5)), int(args.Word(6))}.CopyOnCPU()
})

// Rows is a copy of Count rows of Size bytes in each of some layers.
type Rows struct {
	Dst, Src            RowSide
	Layers, Count, Size int
}

// RowSide is where rows lie. Starts is the address of a table with each layer's address, and Indices that of a table
// with each row's index in a layer. If Indices is 0, the rows are packed from Starts, layer after layer.
type RowSide struct{ Starts, Indices uintptr }

// WordSize is the bytes of an entry in either table.
const WordSize = int(unsafe.Sizeof(0))

// Words views count entries of aligned memory that the CPU can reach.
func Words[T int | uintptr](addr uintptr, count int) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(driver.Bytes(addr, count*WordSize)))), count)
}

// Skip leaves out the first layers and rows of a side that is not packed.
func (s RowSide) Skip(layers, rows int) RowSide {
	return RowSide{s.Starts + uintptr(layers*WordSize), s.Indices + uintptr(rows*WordSize)}
}

// Args is the kernel's arguments.
func (r Rows) Args() [rowArgs]uint64 {
	return [...]uint64{
		uint64(r.Dst.Starts), uint64(r.Dst.Indices), uint64(r.Src.Starts), uint64(r.Src.Indices),
		uint64(r.Layers), uint64(r.Count), uint64(r.Size),
	}
}

// Shape has as many blocks as there is work for, up to most.
func (r Rows) Shape(most int) driver.Shape {
	const lanes, warps, pieceSize = 32, 8, 4096
	pieces := r.Layers * r.Count * ((r.Size + pieceSize - 1) / pieceSize)
	return driver.Line(max(1, min(most, (pieces+warps-1)/warps)), lanes*warps)
}

// At is the copy of a layer's ith row.
func (r Rows) At(layer, i int) Range {
	return Range{r.address(r.Dst, layer, i), r.address(r.Src, layer, i), r.Size}
}

func (r Rows) address(s RowSide, layer, i int) uintptr {
	if s.Indices == 0 {
		return s.Starts + uintptr((layer*r.Count+i)*r.Size)
	}
	return Words[uintptr](s.Starts, r.Layers)[layer] + uintptr(Words[int](s.Indices, r.Count)[i]*r.Size)
}

// Run counts the rows from the ith that follow one another on both sides.
func (r Rows) Run(i int) int {
	length := 1
	for i+length < r.Count && r.follows(r.Dst, i+length) && r.follows(r.Src, i+length) {
		length++
	}
	return length
}

func (r Rows) follows(s RowSide, i int) bool {
	return s.Indices == 0 || Words[int](s.Indices, r.Count)[i] == Words[int](s.Indices, r.Count)[i-1]+1
}

// CopyOnCPU makes the copies now.
func (r Rows) CopyOnCPU() {
	for layer := range r.Layers {
		for i := range r.Count {
			row := r.At(layer, i)
			copy(driver.Bytes(row.Dst, row.Size), driver.Bytes(row.Src, row.Size))
		}
	}
}
