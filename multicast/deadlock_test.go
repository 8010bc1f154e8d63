package multicast

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// A free that synchronised the device would wait for rank 0's stream, which waits for the rank that is freeing.
func TestFreeingWhileAPeerWaitsForThisRank(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(64)
		var buffers []gpumem.Buffer
		for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned, gpumem.Managed} {
			b := must.Get(p.Dev.Allocator(kind).Alloc(p.S, 4<<20))
			p.OK(b.Fill(p.S, 1))
			buffers = append(buffers, b)
		}
		p.OK(p.S.Sync(p.Ctx))
		p.OK(p.Barrier(p.Ctx))
		// Between goroutines on one GPU, Wait returns only once the signal has been queued.
		waited := make(chan error, 1)
		if p.Me == 0 {
			go func() { waited <- m.Wait(p.S, 1) }()
			time.Sleep(10 * time.Millisecond)
		}
		p.OK(p.Barrier(p.Ctx))
		for _, b := range buffers {
			p.OK(b.Free())
		}
		runtime.GC()
		if p.Me == 1 {
			waited <- m.Signal(p.S, 0)
		}
		p.OK(<-waited)
		p.OK(p.S.Sync(p.Ctx))
		p.OK(m.Close(p.Ctx))
	})
}

// Binding to a multicast object blocks until every rank has added its device, and takes no timeout.
func TestARankDiesAtEachStepOfTheSwitch(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	c := machine{twoNodes.Config, twoNodes.nvswitch, twoNodes.fabric, 2, 1}
	lib := c.build(t)
	var failures atomic.Int64
	faults := testranks.Sweep(t, testranks.Config{Size: c.ranks, Fault: testranks.Fault{Kill: true}}, func(t *testing.T, r *testranks.Rank) {
		if p, _ := c.open(t, r, lib); p.life(false, WithPath(Switch)) != nil {
			failures.Add(1)
		}
	})
	if faults < 20 || failures.Load() != int64(faults*c.ranks) {
		t.Errorf("%d deaths gave %d errors, want one on each of %d ranks", faults, failures.Load(), c.ranks)
	}
}

// The stopped rank is alive and says nothing, so only the other's context can end the wait.
func TestARankStopsAtEachStep(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	run := func(rank, step int) (struck bool) {
		ctx, giveUp := context.WithCancel(t.Context())
		defer giveUp()
		returned := make(chan struct{})
		cfg := testranks.Config{Size: 2, Fault: testranks.Fault{Rank: rank, Step: step}, Stall: func() {
			time.AfterFunc(2*time.Millisecond, giveUp)
			<-returned
		}}
		var errs [2]error
		struck = testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
			p, _ := audited(t, r, "host", testdev.Options{})
			own := r.Ctx
			if p.Me != rank {
				own = ctx
				defer close(returned)
			}
			m, err := Alloc(own, p.Group, p.Dev, 1000)
			if err == nil {
				err = errors.Join(m.Resize(own, 4<<20), m.Close(own))
			}
			errs[p.Me] = err
		})
		if struck != (errs[0] != nil) || struck != (errs[1] != nil) || t.Failed() {
			t.Fatalf("with rank %d stopped at step %d, the ranks got %v", rank, step, errs)
		}
		return struck
	}
	run(0, 0)
	defer leakCheck(t)()
	for rank := range 2 {
		step := 1
		for run(rank, step) {
			step++
		}
		if step < 10 {
			t.Errorf("rank %d had only %d steps", rank, step)
		}
	}
}
