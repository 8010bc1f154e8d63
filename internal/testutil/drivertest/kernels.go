package drivertest

import (
	_ "embed"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
)

// PTX is a module for tests. Its comments describe the kernels.
//
//go:embed kernels.ptx
var PTX string

var kernelCases = []testCase{{"LaunchRunsInOrderWithItsOwnArguments", launchInOrder}}

func launchInOrder(f *fixture) {
	offsets, sizes := []int{0, 2, 4, 8, 16}, []int{1, 2, 4, 8, 12}
	want := pattern(28)
	out := f.alloc(driver.GPU, len(want))
	wipe := func() { f.ok(f.dev.Fill(f.main, out, uint32(want[1]), 1, len(want))) } // The kernel leaves byte 1 alone.

	l := &driver.Launch{Shape: driver.Line(1, 1)}
	l.Args.AddWord(uint64(out))
	for i, offset := range offsets {
		copy(l.Args.Add(sizes[i]), want[offset:])
	}
	if f.dev.Supports(driver.FeatureKernels) == nil {
		l.Function = f.function("echo", append([]int{8}, sizes...))
	} else {
		l.Twin = func(args *driver.Args) {
			for i, offset := range offsets {
				copy(driver.Bytes(uintptr(args.Word(0)), len(want))[offset:], args.At(i+1))
			}
		}
	}
	// A first fill or launch may wait for other work.
	wipe()
	f.ok(f.dev.Launch(f.main, l))

	release := f.stall(f.main)
	wipe()
	f.ok(f.dev.Launch(f.main, l))
	clear(l.Args.At(4))
	release()
	f.wantBytes("the arguments", out, want)
}

func (f *fixture) function(name string, params []int) driver.Function {
	f.Helper()
	module, err := f.optional.LoadModule([]byte(PTX))
	f.ok(err)
	f.later(func() error { return f.optional.UnloadModule(module) })
	info, err := f.optional.FindFunction(module, name)
	f.ok(err)
	if info.ParamsKnown && !slices.Equal(info.Params, params) {
		f.Errorf("%s has parameters of %v bytes, want %v", name, info.Params, params)
	}
	return info.Function
}
