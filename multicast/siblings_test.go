package multicast

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// callsBetweenLaunches has rank 1 launch late, and counts the driver's calls that another goroutine gets in meanwhile.
func callsBetweenLaunches(t *testing.T, c machine, captured bool, opts ...Option) (calls int) {
	lib := c.build(t)
	count := func() int {
		return lib.Calls("cuMemsetD8Async") + lib.Calls("cuMemcpyAsync") + lib.Calls("cuMemAllocManaged") + lib.Calls("cuStreamDestroy")
	}
	testranks.Run(t, testranks.Config{Size: c.ranks, Timeout: 20 * time.Second}, func(t *testing.T, r *testranks.Rank) {
		p, drv := c.open(t, r, lib)
		m := p.alloc(1000, opts...)
		x := must.Get(TensorAt(must.Get(m.Local()), dtype.Float32, 0, 200))
		sum := func() error { return m.AllReduce(p.S, x) }
		var graph *gpumem.Graph
		if captured {
			graph = must.Get(p.S.Capture(sum))
			sum = func() error { return graph.Launch(p.S) }
		}
		side, doomed := must.Get(p.Dev.NewStream()), must.Get(p.Dev.NewStream())
		b := must.Get(gpumem.AsTensor(must.Get(p.Dev.Allocator(gpumem.GPU).Alloc(side, 8)), dtype.Uint8, 8))
		p.OK(errors.Join(gpumem.Upload(p.Ctx, side, b, make([]byte, 8)), p.Barrier(p.Ctx)))

		var others sync.WaitGroup
		var errs [4]error
		var late sync.Once
		drv.FailWhen(func(method string) error {
			if p.Me == 1 && (method == "Launch" || method == "LaunchGraph") {
				late.Do(func() {
					before := count()
					others.Go(func() { errs[0] = b.Buffer().Fill(side, 1) })
					others.Go(func() { errs[1] = gpumem.Upload(p.Ctx, side, b, make([]byte, 8)) })
					others.Go(func() { errs[2] = must.Get(p.Dev.Allocator(gpumem.Managed).Alloc(side, 8)).Free() })
					others.Go(func() { errs[3] = doomed.Close() })
					time.Sleep(100 * time.Millisecond)
					calls = count() - before
				})
			}
			return nil
		})
		p.OK(sum())
		others.Wait()
		p.OK(errors.Join(errors.Join(errs[:]...), p.Barrier(p.Ctx), graph.Close(), m.Close(p.Ctx)))
		p.OK(errors.Join(b.Free(), side.Close(), doomed.Close()))
	})
	return calls
}

// In a hardware queue that the ranks share with other streams, such a call could keep the second kernel from starting.
func TestNoCallComesBetweenTheLaunchesOfRanksOnOneGPU(t *testing.T) {
	oneGPU, twoGPUs := standin.Config{GPUs: 1}, standin.Config{GPUs: 2}
	for name, c := range map[string]struct {
		machine
		captured bool
		barrier  BarrierKind
		paused   bool
	}{
		"call":                {machine{Config: oneGPU, ranks: 2}, false, Flags, true},
		"graph":               {machine{Config: oneGPU, ranks: 2}, true, Flags, true},
		"graph without flags": {machine{Config: oneGPU, ranks: 2}, true, StreamOps, true},
		"its siblings share":  {machine{Config: twoGPUs, ranks: 3}, false, Flags, true},
		"a GPU each":          {machine{Config: twoGPUs, ranks: 2}, false, Flags, false},
	} {
		t.Run(name, func(t *testing.T) {
			if calls := callsBetweenLaunches(t, c.machine, c.captured, WithBarrier(c.barrier)); (calls == 0) != c.paused {
				t.Errorf("%d calls came between the launches", calls)
			}
		})
	}
}

func TestRanksOnOneGPUMeetAtALargeCollectivesEntry(t *testing.T) {
	c := machine{Config: standin.Config{GPUs: 1}, ranks: 2}
	lib := c.build(t)
	testranks.Run(t, testranks.Config{Size: c.ranks, Timeout: 20 * time.Second}, func(t *testing.T, r *testranks.Rank) {
		p, drv := c.open(t, r, lib)
		m := p.alloc(blockSize)
		lowerLimits(m)
		before := lib.Calls("cuLaunchKernel")
		p.OK(p.Barrier(p.Ctx))
		drv.FailWhen(func(method string) error {
			if p.Me == 1 && method == "Launch" {
				drv.FailWhen(nil)
				time.Sleep(100 * time.Millisecond)
				if ahead := lib.Calls("cuLaunchKernel") - before; ahead > 1 {
					t.Errorf("rank 0 got %d launches ahead", ahead)
				}
			}
			return nil
		})
		p.OK(m.AllReduce(p.S, must.Get(TensorAt(must.Get(m.Local()), dtype.Float32, 0, m.Info().OneLaunchLimit))))
		p.OK(m.Close(p.Ctx))
	})
}
