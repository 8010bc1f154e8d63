package driver

import (
	"encoding/binary"
	"slices"
)

// FeatureKernels is loading and launching PTX and cubins.
const FeatureKernels Feature = "kernels"

// Limits on the arguments of one launch.
const (
	MaxArgs     = 120
	MaxArgBytes = 4096
)

// Handles of loaded code.
type (
	// Module is a loaded image.
	Module uintptr
	// Function is a kernel, valid as long as its module.
	Function uintptr
)

// Modules loads code for Launch.
type Modules interface {
	// LoadModule takes PTX, a cubin or a fatbin, and does not keep it. It may wait for unrelated work.
	LoadModule(image []byte) (Module, error)
	// UnloadModule takes a module whose launches have finished. It may wait for unrelated work.
	UnloadModule(Module) error
	// FindFunction may wait for unrelated work, since the driver loads each kernel when it is first asked for.
	FindFunction(m Module, name string) (FunctionInfo, error)
	// AllowShared sets the most dynamic shared memory that launches of f may ask for.
	AllowShared(f Function, size int) error
}

// FunctionInfo describes a kernel.
type FunctionInfo struct {
	Function   Function
	MaxThreads int   // in a block
	Params     []int // the size of each, if ParamsKnown
	// ParamsKnown is false on drivers before 12.4.
	ParamsKnown bool
}

// Shape is the threads of a launch. No extent is below 1.
type Shape struct {
	Grid, Block [3]int
	Shared      int // bytes of dynamic shared memory for each block
}

// Line is a one-dimensional shape.
func Line(blocks, threads int) Shape {
	return Shape{Grid: [3]int{blocks, 1, 1}, Block: [3]int{threads, 1, 1}}
}

// Launch is one run of a kernel.
type Launch struct {
	Function Function
	// Twin does the work of the whole grid on the CPU.
	Twin func(*Args)
	Shape
	Args Args
}

// Args is the bytes of a launch's arguments. The zero value has none.
type Args struct {
	data []byte
	ends []int
}

// Add appends an argument of size zeroed bytes, for the caller to fill before the next Add.
func (a *Args) Add(size int) []byte {
	start := len(a.data)
	a.data = slices.Grow(a.data, size)[:start+size]
	a.ends = append(a.ends, len(a.data))
	clear(a.data[start:])
	return a.data[start:]
}

// AddWord appends a 64-bit argument.
func (a *Args) AddWord(word uint64) { binary.LittleEndian.PutUint64(a.Add(8), word) }

// Len counts the arguments.
func (a *Args) Len() int { return len(a.ends) }

// Size is the bytes of all the arguments, without padding.
func (a *Args) Size() int { return len(a.data) }

// At is the bytes of one argument.
func (a *Args) At(i int) []byte {
	if i == 0 {
		return a.data[:a.ends[0]]
	}
	return a.data[a.ends[i-1]:a.ends[i]]
}

// Word reads a 64-bit argument.
func (a *Args) Word(i int) uint64 { return binary.LittleEndian.Uint64(a.At(i)) }

// Reset removes the arguments and keeps their room.
func (a *Args) Reset() { a.data, a.ends = a.data[:0], a.ends[:0] }

// Clone shares nothing with a.
func (a *Args) Clone() *Args { return &Args{slices.Clone(a.data), slices.Clone(a.ends)} }
