package nccl_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

func TestWorkThatCannotFinishIsAborted(t *testing.T) {
	t.Parallel()
	m := newMachine(t, standin.NCCLConfig{})
	t.Run("context", func(t *testing.T) { m.run(t, 2, (*commRank).checkContextAborts) })
	t.Run("death", func(t *testing.T) {
		struck := testranks.Run(t, deathAfterStrand, func(t *testing.T, r *testranks.Rank) {
			g := newCommRank(t, r, m.open(t, r.Rank()), m.Path)
			must.Pass(t, g.connect())
			g.checkDeathAborts()
		})
		if !struck {
			t.Error("no rank died")
		}
	})
	t.Run("connection", func(t *testing.T) {
		m.run(t, 2, func(g *commRank) {
			if g.strand(g.Ctx); g.Me == 0 {
				m.Disconnect(0)
				g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "remote process exited")
			}
			<-g.Done()
		})
	})
	t.Run("close", func(t *testing.T) {
		m.run(t, 2, func(g *commRank) {
			if g.strand(g.Ctx); g.Me == 0 {
				ctx, cancel := context.WithTimeout(g.Ctx, 20*time.Millisecond)
				defer cancel()
				g.Fails(g.comm.Close(ctx), context.DeadlineExceeded, "close")
				g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "aborted")
			}
			<-g.Done()
		})
	})
	t.Run("timeout", func(t *testing.T) {
		err := group.Run(t.Context(), 2, func(ctx context.Context, ranks *group.Group) error {
			g := newCommRank(t, &testranks.Rank{Group: ranks, Ctx: ctx}, m.open(t, ranks.Rank()), m.Path)
			must.Pass(t, g.connect())
			g.strand(ctx)
			<-g.Done()
			return g.S.Sync(ctx)
		}, group.WithTimeout(time.Second))
		must.Fail(t, err, context.DeadlineExceeded, "timeout of 1s")
	})
}

func TestFinishedWorkOutlivesItsContextAndKeepsItsMemory(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		src, dst := g.tensor(dtype.Float32, 64, input(g.Me)), g.tensor(dtype.Float32, 64, zero)
		g.OK(g.S.Sync(g.Ctx))
		other := g.NewStream()
		resume := testdev.Stall(g.TB, other)
		ctx, cancel := context.WithCancel(g.Ctx)
		defer cancel()
		g.OK(g.comm.Queue(ctx, other, nccl.AllReduce(dst, src, nccl.Sum)))
		g.OK(src.Free())
		g.expect("the next buffer", g.tensor(dtype.Float32, 64, zero), zero)
		resume()
		g.OK(other.Sync(ctx))
		cancel()
		g.expect("sum", dst, g.reduced(nccl.Sum, input))
		time.Sleep(30 * time.Millisecond)
		g.OK(g.comm.Err())
	})
}

// wholeLife stops at the first error. If there is none, the sum must be right.
func (m machine) wholeLife(t *testing.T, r *testranks.Rank) error {
	g := newCommRank(t, r, m.open(t, r.Rank()), m.Path)
	if err := g.connect(); err != nil {
		return err
	}
	x, err := g.windows().NewTensor(g.S, dtype.Float32, 100)
	defer x.Free()
	if err := g.Agree(g.Ctx, "allocate", err); err != nil {
		return err
	}
	g.set(x, input(g.Me))
	if _, err := g.comm.RegisterWindow(g.Ctx, x.Buffer()); err != nil {
		return err
	}
	y, err := g.windows().Alloc(g.S, 1)
	defer y.Free()
	if err := g.Agree(g.Ctx, "allocate again", err); err != nil {
		return err
	}
	if _, err := g.comm.Register(g.Ctx, y); err != nil {
		return err
	}
	if err := g.queue(nccl.AllReduce(x, x, nccl.Sum)); err != nil {
		return err
	}
	// A peer that fails in its Close may mark this stream at any moment, even as a Sync returns.
	sum := make([]byte, x.Buffer().Len())
	if _, err := x.Buffer().ReaderAt(g.Ctx, g.S).ReadAt(sum, 0); err != nil {
		return err
	}
	if err := testkit.Compare(sum, g.encode(x, g.reduced(nccl.Sum, input))); err != nil {
		t.Errorf("the sum: %v", err)
	}
	return g.comm.Close(g.Ctx)
}

func TestEveryStepFailsOrKillsEveryRank(t *testing.T) {
	t.Parallel()
	m := newMachine(t, standin.NCCLConfig{})
	for _, kill := range []bool{false, true} {
		const size, steps = 2, 11
		faults := testranks.Sweep(t, testranks.Config{Size: size, Fault: testranks.Fault{Kill: kill}}, func(t *testing.T, r *testranks.Rank) {
			err := m.wholeLife(t, r)
			if rank, named := group.FailedRank(err); r.Fault.Step > steps {
				must.Pass(t, err)
			} else if !named || rank != r.Fault.Rank {
				t.Errorf("got %v", err)
			}
		})
		if faults != size*steps {
			t.Errorf("%d faults struck", faults)
		}
	}
}

func TestEveryCallOfNCCLFails(t *testing.T) {
	t.Parallel()
	m := newMachine(t, standin.NCCLConfig{})
	for nth := 1; !m.FailurePending() && !t.Failed(); nth++ {
		m.Fail(nth)
		errs := make([]error, 2)
		testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) { errs[r.Rank()] = m.wholeLife(t, r) })
		if err := errors.Join(errs...); m.FailurePending() {
			must.Pass(t, err)
		} else if must.Fail(t, err, nil, "stand-in error"); errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("call %d: a rank was left waiting: %v", nth, err)
		}
	}
}

func TestClosingInAnyOrder(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		x := g.windowTensor(1)
		r, err := g.comm.RegisterWindow(g.Ctx, x.Buffer())
		if g.OK(err); r.Window() == 0 || g.comm.Handle() == 0 {
			g.Error("a handle is missing")
		}
		g.OK(x.Free())
		g.OK(g.Dev.Close())
		g.OK(errors.Join(r.Close(g.Ctx), g.comm.Close(g.Ctx), g.Barrier(g.Ctx)))
		if g.Fails(g.queue(), gpumem.ErrClosed, "communicator"); g.comm.Handle() != 0 {
			g.Error("a freed handle is given out")
		}
	})
}
