package gpumem_test

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// The stand-in gives each function only at the version of its signature, so a wrong ABI fails the test.
func TestEachDriverReleaseWorksOrSaysWhatItLacks(t *testing.T) {
	for _, version := range []int{12000, 12080, 13000} {
		for _, missing := range []string{"", "cuMemCreate", "cuLaunchKernel"} {
			t.Run(fmt.Sprint(version, missing), func(t *testing.T) {
				r := standInRig(t, standin.New(t, standin.Config{Version: version, Missing: missing}), 0)
				const size, tail = 5 << 30, 4 << 10
				huge := r.own(r.allocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}).Alloc(r.s, size))
				dst, src := r.view(huge, size-tail, tail), r.alloc(gpumem.GPU, tail)
				want := r.scribble(src)
				err := r.s.CopyBatch(blockCopies(t, dst, src, 64))
				if missing == "cuLaunchKernel" {
					r.refused(err, errors.ErrUnsupported, missing)
					err = dst.CopyFrom(r.s, src)
				}
				r.ok(err)
				r.holds(dst, want)
				if missing == "cuMemCreate" {
					r.refused(r.dev.Require(gpumem.FeatureVirtualMemory), errors.ErrUnsupported, missing)
				}
			})
		}
	}
}

// This is at its strictest with GOEXPERIMENT=cgocheck2 and -gcflags=all=-d=checkptr.
func TestGoSlicesReachTheDriverWhileTheCollectorRuns(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	withKernels(t, func(r rig) {
		_, echo := r.kernel("echo")
		const size = 4 << 10
		out, dst, src := r.zeroed(gpumem.GPU, len(echoed)), r.alloc(gpumem.GPU, size), r.alloc(gpumem.GPU, size)
		for round := range byte(20) {
			values := slices.Repeat([]byte{round}, size)
			args, copies := echoArgs(out), blockCopies(r, dst, src, 64)
			r.ok(out.Fill(r.s, 0), gpumem.Upload(r.ctx(), r.s, need(gpumem.AsTensor(src, dtype.Uint8, size))(r), values))
			r.ok(r.s.Launch(echo, oneThread, args...), r.s.CopyBatch(copies))
			r.refused(r.s.Launch(echo, oneThread, echoArgs(values)...), "Go memory")
			clear(values)
			clear(args)
			clear(copies)
			runtime.GC()
			r.holds(out, echoed)
			r.holds(dst, slices.Repeat([]byte{round}, size))
		}
	})
}
