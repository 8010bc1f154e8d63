package nccl_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

// onGPU runs ranks as processes that share the GPU which $GPUMEM_DEVICE names.
func onGPU(t *testing.T, cfg testranks.Config, fn func(*commRank)) {
	if !testdev.OnGPU {
		t.Skip("$GPUMEM_DEVICE names no GPU")
	}
	t.Parallel()
	cfg.Processes, cfg.Timeout, cfg.Env = true, time.Minute, testdev.NCCLEnv()
	testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
		g, start := newCommRank(t, r, testdev.Open(t), ""), time.Now()
		must.Pass(t, g.connect())
		t.Logf("%+v after %v", g.comm.Info(), time.Since(start))
		if g.comm.Info().SharedGPU != (g.N > 1) {
			t.Error("SharedGPU is wrong")
		}
		fn(g)
		must.Pass(t, g.comm.Close(g.Ctx))
	})
}

func TestValuesOnAGPU(t *testing.T) {
	t.Parallel()
	for size := 1; size <= 4; size++ {
		t.Run(fmt.Sprint(size), func(t *testing.T) { onGPU(t, testranks.Config{Size: size}, (*commRank).checkValues) })
	}
}

// strand has rank 0 queue, on connections that exist, a sum that rank 1 never joins.
func (g *commRank) strand(ctx context.Context) {
	x := g.tensor(dtype.Float32, 1000, input(g.Me))
	g.OK(g.queue(nccl.AllReduce(x, x, nccl.Sum)))
	g.expect("sum", x, g.reduced(nccl.Sum, input))
	if g.Me == 0 {
		g.OK(g.comm.Queue(ctx, g.S, nccl.AllReduce(x, x, nccl.Sum)))
	}
	// A rank that has passed this may be gone before the other has.
	if err := g.Barrier(g.Ctx); !errors.Is(err, group.ErrFailed) {
		g.OK(err)
	}
}

func (g *commRank) checkContextAborts() {
	ctx, cancel := context.WithCancel(g.Ctx)
	g.strand(ctx)
	if cancel(); g.Me == 0 {
		g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "a context ended before its work had finished")
	} else {
		<-g.Done()
		g.OK(g.S.Sync(g.Ctx)) // Its own work was complete.
	}
	g.Fails(g.queue(), context.Canceled, "rank 0")
}

// The rank that dies has made four calls in New, and one in strand.
var deathAfterStrand = testranks.Config{Size: 2, Fault: testranks.Fault{Rank: 1, Step: 6, Kill: true}}

func (g *commRank) checkDeathAborts() {
	g.strand(g.Ctx)
	if g.Step() != nil {
		return
	}
	for range 2 {
		g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "work was aborted")
	}
}

func TestAContextAbortsOnAGPU(t *testing.T) {
	onGPU(t, testranks.Config{Size: 2}, (*commRank).checkContextAborts)
}

func TestADeathAbortsOnAGPU(t *testing.T) { onGPU(t, deathAfterStrand, (*commRank).checkDeathAborts) }

// The tensors span several of a pool's pages. A cold capture has NCCL connect the ranks inside it.
func TestReplaysOnAGPU(t *testing.T) {
	t.Parallel()
	run := func(name string, size int, capture capturer, warm bool) {
		t.Run(name, func(t *testing.T) {
			onGPU(t, testranks.Config{Size: size}, func(g *commRank) {
				g.checkReplays(capture, 600_000, warm)
				g.OK(g.S.Sync(g.Ctx), g.Barrier(g.Ctx))
			})
		})
	}
	run("alone", 1, (*commRank).capture, true)
	run("warm", 2, (*commRank).capture, true)
	run("cold", 2, (*commRank).capture, false)
	run("foreign", 2, (*commRank).captureAsLibrary, true)
}

func TestADeathAbortsAReplayOnAGPU(t *testing.T) {
	onGPU(t, deathAfterStrand, func(g *commRank) { g.checkDeathAbortsReplay((*commRank).capture) })
}
