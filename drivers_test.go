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
				r := standInPair(t, standin.New(t, standin.Config{Version: version, Missing: missing}), 0)
				const size, tail = 5 << 30, 4 << 10
				huge := r.Own(r.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}).Alloc(r.S, size))
				dst, src := r.View(huge, size-tail, tail), r.Alloc(gpumem.GPU, tail)
				want := r.scribble(src)
				err := r.S.CopyBatch(blockCopies(t, dst, src, 64))
				if missing == "cuLaunchKernel" {
					r.refused(err, errors.ErrUnsupported, missing)
					err = dst.CopyFrom(r.S, src)
				}
				r.OK(err)
				r.Holds(dst, want)
				if missing == "cuMemCreate" {
					r.refused(r.Dev.Require(gpumem.FeatureVirtualMemory), errors.ErrUnsupported, missing)
				}
			})
		}
	}
}

// This is at its strictest with GOEXPERIMENT=cgocheck2 and -gcflags=all=-d=checkptr.
func TestGoSlicesReachTheDriverWhileTheCollectorRuns(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	withKernels(t, func(r streamPair) {
		_, echo := r.kernel("echo")
		const size = 4 << 10
		out, dst, src := r.zeroed(gpumem.GPU, len(echoed)), r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.GPU, size)
		for round := range byte(20) {
			values := slices.Repeat([]byte{round}, size)
			args, copies := echoArgs(out), blockCopies(r, dst, src, 64)
			r.OK(out.Fill(r.S, 0), gpumem.Upload(r.Ctx, r.S, need(gpumem.AsTensor(src, dtype.Uint8, size))(r), values))
			r.OK(r.S.Launch(echo, oneThread, args...), r.S.CopyBatch(copies))
			r.refused(r.S.Launch(echo, oneThread, echoArgs(values)...), "Go memory")
			clear(values)
			clear(args)
			clear(copies)
			runtime.GC()
			r.Holds(out, echoed)
			r.Holds(dst, slices.Repeat([]byte{round}, size))
		}
	})
}
