// Package kernels holds the library's own kernels. Each is CUDA C++ for a GPU, and has a twin: a Go function that
// does the same work on the host device.
//
// To add one:
//
//  1. Write it in NAME.cu as extern "C", with only 64-bit parameters. Shared code goes in a .cuh file.
//  2. In NAME.go, embed NAME.ptx and call define with the twin, which does the work of the whole grid.
//  3. Run go generate, with $NVCC naming the compiler of CUDA 12.0: a newer one's PTX needs a newer driver.
//  4. Launch it with ops.LaunchBuiltin, and compare the two in a test with onKernelAndTwin.
//
// A source that needs a newer GPU has a line such as "// nvcc: -arch=compute_90". Only the feature that knows the
// GPU to be new enough loads it.
package kernels

//go:generate go run ./gen

import (
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
)

// Kernel is one of the library's kernels.
type Kernel struct {
	source *source
	name   string
	params int
	twin   func(*driver.Args)
	index  int
}

// source is one .cu file, and so one module.
type source struct{ name, ptx string }

// mostKernels bounds the calls of define.
const mostKernels = 48

var defined atomic.Int32

func (s *source) define(name string, params int, twin func(*driver.Args)) *Kernel {
	return &Kernel{source: s, name: name, params: params, twin: twin, index: int(defined.Add(1)) - 1}
}

// Lazy lists the kernels that load at their first use. The others are loaded by their feature's set-up.
func Lazy() []*Kernel { return []*Kernel{CopyBatch, CopyRows, Convert} }
