// Package kernels holds the library's own kernels. Each is CUDA C++ for a GPU, and has a twin: a Go function that
// does the same work on the host device.
//
// To add one:
//
//  1. Write it in NAME.cu as extern "C", with only 64-bit parameters. Shared code goes in a .cuh file.
//  2. In NAME.go, call define with its twin, which does the work of the whole grid.
//  3. Run go generate, with $NVCC naming the compiler of CUDA 12.0: a newer one's PTX needs a newer driver.
//  4. Launch it with ops.LaunchBuiltin, and compare the two in a test with onKernelAndTwin.
//
// A source that needs a newer GPU has a line such as "// nvcc: -arch=compute_90". Only the feature that knows the
// GPU to be new enough loads it.
package kernels

//go:generate go run ./gen

import (
	"bytes"
	"embed"

	"github.com/gpumem/gpumem/internal/driver"
)

//go:embed *.ptx
var images embed.FS

// Kernel is one of the library's kernels.
type Kernel struct {
	source, name string
	params       int
	twin         func(*driver.Args)
	index        int
}

// all is complete once the package is initialised.
var all []*Kernel

// define declares the kernel of that name in source.cu.
func define(source, name string, params int, twin func(*driver.Args)) *Kernel {
	k := &Kernel{source: source, name: name, params: params, twin: twin, index: len(all)}
	all = append(all, k)
	return k
}

func (k *Kernel) image() ([]byte, error) { return images.ReadFile(k.source + ".ptx") }

// Portable lists the kernels that load on every GPU.
func Portable() (list []*Kernel) {
	for _, k := range all {
		if image, _ := k.image(); bytes.Contains(image, []byte(".target sm_50")) {
			list = append(list, k)
		}
	}
	return list
}
