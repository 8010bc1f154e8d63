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
func (g *poolRank) live() (err error) {
	agree := func(err error) error {
		outcomes, gatherErr := g.AllGather(g.Ctx, fmt.Append(nil, err == nil))
		for rank, outcome := range outcomes {
			if string(outcome) != fmt.Sprint(err == nil) {
				g.Errorf("rank %d differs from this one's %v", rank, err)
			}
		}
		return errors.Join(err, gatherErr)
	}
	p, err := userbuf.New(g.Ctx, g.Group, g.Dev, userbuf.Config{BufferSize: 64, MinSlots: 1, Comm: g.comm})
	defer func() { err = errors.Join(err, p.Close(g.Ctx)) }()
	if err = agree(err); err != nil {
		return err
	}
	for range 2 {
		b, err := p.Acquire(g.Ctx, g.S, 64)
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
		g := newPoolRank(t, r, dev)
		err = g.live()
		if g.OK(dev.Close()); len(counter.Outstanding()) > 0 {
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
		if g.comm, err = nccl.New(g.Ctx, g.Group, g.Dev, nccl.WithLibrary(library.Path)); err != nil {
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
		g := newPoolRank(t, r, dev)
		p := g.pool(userbuf.Config{BufferSize: size, MinSlots: 2})
		// There is room for one more slot, though not for the two of a doubling.
		live := []gpumem.Tensor{g.acquire(p, g.S, 9, 0), g.acquire(p, g.S, 9, 1), g.acquire(p, g.S, 9, 2)}
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, size)), gpumem.ErrOutOfMemory, "rank 0")
		for i, x := range live {
			g.sum(p, x, i)
			g.OK(x.Free())
		}
		g.OK(errors.Join(p.Close(g.Ctx), dev.Close()))
	})
}

func TestGrowthAloneEndsWithItsContext(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 1})
		x := g.acquire(p, g.S, 1, 0)
		if g.OK(g.Barrier(g.Ctx)); g.Me == 0 {
			ctx, cancel := context.WithTimeout(g.Ctx, 50*time.Millisecond)
			defer cancel()
			g.Fails(errOf(p.Acquire(ctx, g.S, 1)), context.DeadlineExceeded, "")
		}
		<-g.Done()
		g.OK(x.Free())
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, 1)), group.ErrFailed, "")
		g.Fails(p.Close(g.Ctx), group.ErrFailed, "")
	})
}

func TestAFailureReachesEveryStreamOfABuffer(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x, reader := g.acquire(p, g.S, 4, 0), g.NewStream()
		if g.OK(g.Barrier(g.Ctx)); g.Me == 0 {
			g.OK(errors.Join(p.AllReduce(g.Ctx, g.S, x), errOf(x.Ptr(reader))))
			g.Fail(errors.New("rank 1 never came"))
			g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "never came")
			g.Fails(reader.Sync(g.Ctx), group.ErrFailed, "never came")
			late := g.NewStream()
			g.OK(late.Sync(g.Ctx))
			g.Fails(gpumem.Download(g.Ctx, late, make([]float32, 4), x), group.ErrFailed, "never came")
		}
		<-g.Done()
		g.Fails(p.Close(g.Ctx), group.ErrFailed, "")
	})
}

// The slot has gone on to other streams while the reader is still waiting for its sum.
func TestAFailureReachesTheStreamsOfEarlierBuffers(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		first, reader := g.NewStream(), g.NewStream()
		x := g.acquire(p, first, 4, 0)
		summed, err := g.Dev.NewEvent()
		if g.OK(errors.Join(err, g.Barrier(g.Ctx))); g.Me == 0 {
			g.OK(errors.Join(p.AllReduce(g.Ctx, g.S, x), g.S.Record(summed)))
			for _, s := range []*gpumem.Stream{first, reader} {
				g.OK(errors.Join(s.Wait(summed), errOf(x.Ptr(s))))
			}
			g.OK(x.Free())
			g.OK(g.acquire(p, g.S, 4, 0).Free())
			g.Fail(errors.New("rank 1 never came"))
			g.Fails(first.Sync(g.Ctx), group.ErrFailed, "never came")
			g.Fails(reader.Sync(g.Ctx), group.ErrFailed, "never came")
		}
		<-g.Done()
		g.Fails(p.Close(g.Ctx), group.ErrFailed, "")
		g.OK(summed.Close())
	})
}

func TestCloseWaitsForWorkOnFreedBuffers(t *testing.T) {
	onHost(t, 1, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.S, 16, 0)
		saved, reader := g.scratch(x), g.NewStream()
		g.OK(errors.Join(gpumem.Fill(g.S, x, float32(3)), g.S.Sync(g.Ctx)))
		time.AfterFunc(50*time.Millisecond, testdev.Stall(g.TB, reader))
		g.OK(errors.Join(saved.CopyFrom(reader, x), x.Free(), p.Close(g.Ctx)))
		g.expect(g.S, saved, all(3))
		g.OK(saved.Free())
	})
}

func TestTheDeviceClosesItsPools(t *testing.T) {
	library, start := standIns(t)
	for _, overNCCL := range []bool{false, true} {
		testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
			g := newPoolRank(t, r, testdev.OpenNamed(t, "host", testdev.Options{}))
			if overNCCL {
				g = start(t, r)
				g.connect(library.Path)
			}
			p := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 1})
			x, y := g.acquire(p, g.S, 4, 0), g.acquire(p, g.S, 4, 1)
			g.OK(errors.Join(p.AllReduce(g.Ctx, g.S, y), y.Free()))
			g.Fails(g.Dev.Close(), gpumem.ErrLeak, "1 of the pool's")
			g.Fails(x.Free(), gpumem.ErrClosed, "")
			g.Fails(errOf(p.AcquireTensor(g.Ctx, g.S, dtype.Float32, 1)), gpumem.ErrClosed, "")
			g.OK(errors.Join(p.Close(g.Ctx), g.Err()))
		})
	}
}

func TestEachProcessIsKilledAtEachStep(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("it runs on the host device")
	}
	t.Parallel()
	cfg := testranks.Config{Size: 2, Processes: true, Timeout: 10 * time.Second, Fault: testranks.Fault{Kill: true}}
	faults := testranks.Sweep(t, cfg, func(t *testing.T, r *testranks.Rank) {
		err := newPoolRank(t, r, testdev.OpenNamed(t, "host", testdev.Options{})).live()
		if rank, named := group.FailedRank(err); err != nil && (!named || rank != r.Fault.Rank || r.Ctx.Err() != nil) {
			t.Errorf("got %v", err)
		}
	})
	if faults < 30 {
		t.Errorf("only %d faults struck", faults)
	}
}
