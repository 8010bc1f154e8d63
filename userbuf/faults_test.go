//go:build linux

package userbuf_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

// live makes a pool, grows it and closes it. If the group outlives a failure, all ranks must have seen the same.
func (g *rig) live() (err error) {
	agree := func(err error) error {
		outcomes, gatherErr := g.AllGather(g.Ctx, fmt.Append(nil, err == nil))
		for rank, outcome := range outcomes {
			if string(outcome) != fmt.Sprint(err == nil) {
				g.t.Errorf("rank %d differs from this one's %v", rank, err)
			}
		}
		return errors.Join(err, gatherErr)
	}
	p, err := userbuf.New(g.Ctx, g.Group, g.dev, userbuf.Config{BufferSize: 64, MinSlots: 1, Comm: g.comm})
	defer func() { err = errors.Join(err, p.Close(g.Ctx)) }()
	if err = agree(err); err != nil {
		return err
	}
	for range 2 {
		b, err := p.Acquire(g.Ctx, g.s, 64)
		defer b.Free() //nolint:gocritic // Both must be live for the pool to grow.
		if err = agree(err); err != nil {
			return err
		}
	}
	return nil
}

// sweep wants each fault to fail both ranks or, where the step had a fallback, neither.
func sweep(t *testing.T, fn func(*testing.T, *testranks.Rank) error) {
	for _, kill := range []bool{false, true} {
		var mu sync.Mutex
		failures := map[testranks.Fault][]error{}
		cfg := testranks.Config{Size: 2, Timeout: 10 * time.Second, Fault: testranks.Fault{Kill: kill}}
		faults := testranks.Sweep(t, cfg, func(t *testing.T, r *testranks.Rank) {
			err := fn(t, r)
			if r.Ctx.Err() != nil {
				t.Errorf("it waited until its deadline: %v", err)
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures[r.Fault] = append(failures[r.Fault], err)
			}
		})
		for fault, errs := range failures {
			if len(errs) != cfg.Size {
				t.Errorf("%+v failed only one rank: %v", fault, errs)
			}
		}
		if len(failures) < 30 || len(failures) > faults || kill && len(failures) < faults {
			t.Errorf("kill %v: %d faults failed %d jobs", kill, faults, len(failures))
		}
	}
}

func TestEachRankFailsAtEachStep(t *testing.T) {
	t.Parallel()
	sweep(t, func(t *testing.T, r *testranks.Rank) error {
		dev, counter, err := testdev.OpenWrapped("host")
		if err != nil {
			t.Fatal(err)
		}
		g := newRig(t, r, dev)
		err = g.live()
		if g.must(dev.Close()); len(counter.Outstanding()) > 0 {
			t.Errorf("left: %v", counter.Outstanding())
		}
		return err
	})
}

func TestEachRankFailsAtEachStepOverNCCL(t *testing.T) {
	t.Parallel()
	library, start := standIns(t) // They fail the test if anything is left.
	sweep(t, func(t *testing.T, r *testranks.Rank) (err error) {
		g := start(t, r)
		if g.comm, err = nccl.New(g.Ctx, g.Group, g.dev, nccl.WithLibrary(library.Path)); err != nil {
			return err
		}
		return errors.Join(g.live(), g.comm.Close(g.Ctx))
	})
}

func TestGrowthThatDoesNotFitOnOneRank(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		const size = 7 << 20
		dev, err := gpumem.Open("host", gpumem.WithHostCapacity((26+100*r.Rank())<<20))
		if err != nil {
			t.Fatal(err)
		}
		g := newRig(t, r, dev)
		p := g.pool(userbuf.Config{BufferSize: size, MinSlots: 2})
		// There is room for one more slot, though not for the two of a doubling.
		live := []gpumem.Tensor{g.acquire(p, g.s, 9, 0), g.acquire(p, g.s, 9, 1), g.acquire(p, g.s, 9, 2)}
		g.refused(errOf(p.Acquire(g.Ctx, g.s, size)), gpumem.ErrOutOfMemory, "rank 0")
		for i, x := range live {
			g.sum(p, x, i)
			g.must(x.Free())
		}
		g.must(errors.Join(p.Close(g.Ctx), dev.Close()))
	})
}

func TestGrowthAloneEndsWithItsContext(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 1})
		x := g.acquire(p, g.s, 1, 0)
		if g.must(g.Barrier(g.Ctx)); g.me == 0 {
			ctx, cancel := context.WithTimeout(g.Ctx, 50*time.Millisecond)
			defer cancel()
			g.refused(errOf(p.Acquire(ctx, g.s, 1)), context.DeadlineExceeded, "")
		}
		<-g.Done()
		g.must(x.Free())
		g.refused(errOf(p.Acquire(g.Ctx, g.s, 1)), group.ErrFailed, "")
		g.refused(p.Close(g.Ctx), group.ErrFailed, "")
	})
}

func TestAFailureReachesEveryStreamOfABuffer(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x, reader := g.acquire(p, g.s, 4, 0), testdev.NewStream(g.t, g.dev)
		if g.must(g.Barrier(g.Ctx)); g.me == 0 {
			g.must(errors.Join(p.AllReduce(g.Ctx, g.s, x), errOf(x.Ptr(reader))))
			g.Fail(errors.New("rank 1 never came"))
			g.refused(g.s.Sync(g.Ctx), group.ErrFailed, "never came")
			g.refused(reader.Sync(g.Ctx), group.ErrFailed, "never came")
			late := testdev.NewStream(g.t, g.dev)
			g.must(late.Sync(g.Ctx))
			g.refused(gpumem.Download(g.Ctx, late, make([]float32, 4), x), group.ErrFailed, "never came")
		}
		<-g.Done()
		g.refused(p.Close(g.Ctx), group.ErrFailed, "")
	})
}

// The slot has gone on to other streams while the reader is still waiting for its sum.
func TestAFailureReachesTheStreamsOfEarlierBuffers(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		first, reader := testdev.NewStream(g.t, g.dev), testdev.NewStream(g.t, g.dev)
		x := g.acquire(p, first, 4, 0)
		summed, err := g.dev.NewEvent()
		if g.must(errors.Join(err, g.Barrier(g.Ctx))); g.me == 0 {
			g.must(errors.Join(p.AllReduce(g.Ctx, g.s, x), g.s.Record(summed)))
			for _, s := range []*gpumem.Stream{first, reader} {
				g.must(errors.Join(s.Wait(summed), errOf(x.Ptr(s))))
			}
			g.must(x.Free())
			g.must(g.acquire(p, g.s, 4, 0).Free())
			g.Fail(errors.New("rank 1 never came"))
			g.refused(first.Sync(g.Ctx), group.ErrFailed, "never came")
			g.refused(reader.Sync(g.Ctx), group.ErrFailed, "never came")
		}
		<-g.Done()
		g.refused(p.Close(g.Ctx), group.ErrFailed, "")
		g.must(summed.Close())
	})
}

func TestCloseWaitsForWorkOnFreedBuffers(t *testing.T) {
	onHost(t, 1, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.s, 16, 0)
		saved, reader := g.scratch(x), testdev.NewStream(g.t, g.dev)
		g.must(errors.Join(gpumem.Fill(g.s, x, float32(3)), g.s.Sync(g.Ctx)))
		time.AfterFunc(50*time.Millisecond, testdev.Stall(g.t, reader))
		g.must(errors.Join(saved.CopyFrom(reader, x), x.Free(), p.Close(g.Ctx)))
		g.expect(g.s, saved, all(3))
		g.must(saved.Free())
	})
}

func TestTheDeviceClosesItsPools(t *testing.T) {
	library, start := standIns(t)
	for _, overNCCL := range []bool{false, true} {
		testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
			g := newRig(t, r, open(t, "host", testdev.Options{}))
			if overNCCL {
				g = start(t, r)
				g.connect(library.Path)
			}
			p := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 1})
			x, y := g.acquire(p, g.s, 4, 0), g.acquire(p, g.s, 4, 1)
			g.must(errors.Join(p.AllReduce(g.Ctx, g.s, y), y.Free()))
			g.refused(g.dev.Close(), gpumem.ErrLeak, "1 of the pool's")
			g.refused(x.Free(), gpumem.ErrClosed, "")
			g.refused(errOf(p.AcquireTensor(g.Ctx, g.s, dtype.Float32, 1)), gpumem.ErrClosed, "")
			g.must(errors.Join(p.Close(g.Ctx), g.Err()))
		})
	}
}

func TestEachProcessIsKilledAtEachStep(t *testing.T) {
	if onGPU {
		t.Skip("it runs on the host device")
	}
	t.Parallel()
	cfg := testranks.Config{Size: 2, Processes: true, Timeout: 10 * time.Second, Fault: testranks.Fault{Kill: true}}
	faults := testranks.Sweep(t, cfg, func(t *testing.T, r *testranks.Rank) {
		err := newRig(t, r, open(t, "host", testdev.Options{})).live()
		if rank, named := group.FailedRank(err); err != nil && (!named || rank != r.Fault.Rank || r.Ctx.Err() != nil) {
			t.Errorf("got %v", err)
		}
	})
	if faults < 30 {
		t.Errorf("only %d faults struck", faults)
	}
}
