package group_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// everywhere runs a job as goroutines and as processes, on one node and as if on several.
func everywhere(t *testing.T, size int, fn testranks.Func) {
	for name, cfg := range map[string]testranks.Config{
		"goroutines": {}, "processes": {Processes: true},
		"goroutines on nodes": {Nodes: size}, "processes on nodes": {Processes: true, Nodes: 2},
	} {
		cfg.Size = size
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testranks.Run(t, cfg, fn)
		})
	}
}

func wantRank(t *testing.T, err error, want int) {
	t.Helper()
	if rank, ok := group.FailedRank(err); !ok || rank != want {
		t.Fatalf("%v does not name rank %d", err, want)
	}
}

func exchangeValues(ctx context.Context, t *testing.T, g *group.Group) {
	t.Helper()
	value := func(rank, round int) []byte { return bytes.Repeat([]byte{byte(rank), 0, 0xff}, rank*round*round*5000) }
	for round := range 4 {
		all, err := g.AllGather(ctx, value(g.Rank(), round))
		must.Pass(t, err)
		for rank := range g.Size() {
			if !bytes.Equal(all[rank], value(rank, round)) {
				t.Fatalf("round %d: wrong value from rank %d", round, rank)
			}
		}
		root := round % g.Size()
		got, err := g.Broadcast(ctx, root, fmt.Append(nil, g.Rank(), round))
		if must.Pass(t, err); string(got) != fmt.Sprint(root, round) {
			t.Fatalf("broadcast from %d gave %q", root, got)
		}
	}
}

func TestValues(t *testing.T) {
	for size := 1; size <= 4; size++ {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			everywhere(t, size, func(t *testing.T, r *testranks.Rank) { exchangeValues(r.Ctx, t, r.Group) })
		})
	}
}

func TestBarrierWaitsForAll(t *testing.T) {
	var arrived atomic.Int32
	must.Pass(t, group.Run(t.Context(), 5, func(ctx context.Context, g *group.Group) error {
		time.Sleep(time.Duration(g.Rank()) * 5 * time.Millisecond)
		arrived.Add(1)
		err := g.Barrier(ctx)
		if arrived.Load() != 5 {
			t.Errorf("%v passed early", g)
		}
		return err
	}))
}

func TestAgree(t *testing.T) {
	everywhere(t, 3, func(t *testing.T, r *testranks.Rank) {
		own := []error{nil, fmt.Errorf("no room: %w", gpumem.ErrOutOfMemory), errors.ErrUnsupported}[r.Rank()]
		err := r.Agree(r.Ctx, "load weights", own)
		must.Fail(t, err, gpumem.ErrOutOfMemory, "load weights: failed on rank 1: no room: out of memory; also on rank 2")
		wantRank(t, err, 1)
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, group.ErrFailed) || r.Rank() == 1 && !errors.Is(err, own) {
			t.Errorf("%v is of the wrong kind", err)
		}
		must.Pass(t, r.Agree(r.Ctx, "go on", nil))
	})
}

func TestBadArgumentsReachAllRanks(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 3}, func(t *testing.T, r *testranks.Rank) {
		_, err := r.AllGather(r.Ctx, make([]byte, r.Rank()<<20))
		must.Fail(t, err, nil, "rank 2: its value has 2097152 bytes")
		_, err = r.Broadcast(r.Ctx, 3, nil)
		must.Fail(t, err, nil, "no rank 3")
		_, err = r.SplitRanks(r.Ctx, [][]int{{0, 1}, {1, 0}, nil}[r.Rank()])
		must.Fail(t, err, group.ErrMismatch, "rank 0 lists [0 1], but rank 1 lists [1 0]")
		_, err = r.SplitRanks(r.Ctx, [][]int{{0}, {1, 1}, {2, 7}}[r.Rank()])
		must.Fail(t, err, nil, "rank 1 is listed twice")
		_, err = r.SplitAlong(r.Ctx, group.Layout{Pipeline: 1 + r.Rank()/2*2}, group.TensorParallel)
		must.Fail(t, err, group.ErrMismatch, "rank 2 has the tensor axis of tensor 1 x context 1 x pipeline 3")
		_, err = r.SplitAlong(r.Ctx, group.Layout{Tensor: 2}, group.TensorParallel)
		must.Fail(t, err, nil, "takes 2 ranks, but there are 3")
		must.Pass(t, r.Barrier(r.Ctx))
	})
}

func TestSplit(t *testing.T) {
	everywhere(t, 4, func(t *testing.T, r *testranks.Rank) {
		check := func(g *group.Group, err error, want ...int) {
			t.Helper()
			if must.Pass(t, err); !slices.Equal(g.JobRanks(), want) || g.Rank() != slices.Index(want, r.Rank()) {
				t.Fatalf("got %v of %v, want %v", g, g.JobRanks(), want)
			}
			if g != nil {
				exchangeValues(r.Ctx, t, g)
			}
		}
		odd := r.Rank() % 2
		half, err := r.Split(r.Ctx, odd, -r.Rank())
		check(half, err, 2+odd, odd)
		nested, err := half.SplitRanks(r.Ctx, []int{1, 0})
		check(nested, err, odd, 2+odd)
		some, err := r.SplitRanks(r.Ctx, []int{3, 1, 2})
		check(some, err, []int{3, 1, 2}[:min(r.Rank(), 1)*3]...)
		stage, err := r.SplitAlong(r.Ctx, group.Layout{Pipeline: 2}, group.PipelineParallel)
		check(stage, err, odd, 2+odd)
		must.Pass(t, half.Close())
		if !isDone(nested) || isDone(r.Group) {
			t.Error("closing a group must end it and those split from it, and no other")
		}
		must.Fail(t, nested.Barrier(r.Ctx), gpumem.ErrClosed, "closed")
		must.Pass(t, r.Barrier(r.Ctx))
	})
}

func TestDifferentCallsAreCaught(t *testing.T) {
	everywhere(t, 3, func(t *testing.T, r *testranks.Rank) {
		_, err := r.Broadcast(r.Ctx, r.Rank()/2, []byte("x"))
		must.Fail(t, err, group.ErrMismatch, `called "Broadcast from rank 1" where rank 0 called "Broadcast from rank 0"`)
		must.Fail(t, r.Barrier(r.Ctx), group.ErrFailed, "rank 2")
	})
}

func TestLeavingIsNoFailureUntilTheRankIsNeeded(t *testing.T) {
	for leaver := range 2 {
		t.Run(fmt.Sprint(leaver), func(t *testing.T) {
			everywhere(t, 3, func(t *testing.T, r *testranks.Rank) {
				rest, err := r.SplitRanks(r.Ctx, []int{1 - leaver, 2})
				if must.Pass(t, err); r.Rank() == leaver {
					return
				}
				time.Sleep(50 * time.Millisecond)
				must.Pass(t, rest.Barrier(r.Ctx))
				err = r.Barrier(r.Ctx)
				must.Fail(t, err, group.ErrFailed, "closed the group")
				wantRank(t, err, leaver)
			})
		})
	}
}

func TestGivingUpFailsTheOthers(t *testing.T) {
	everywhere(t, 3, func(t *testing.T, r *testranks.Rank) {
		if r.Rank() == 2 {
			<-r.Done()
			must.Fail(t, r.Err(), context.DeadlineExceeded, "waiting for rank 2")
			return
		}
		ctx, cancel := context.WithTimeout(r.Ctx, []time.Duration{time.Second / 2, time.Minute}[r.Rank()])
		defer cancel()
		must.Fail(t, r.Barrier(ctx), context.DeadlineExceeded, "waiting for rank 2")
	})
}

func TestEveryFaultAtEveryStep(t *testing.T) {
	const size, steps = 3, 3
	for name, cfg := range map[string]testranks.Config{
		"fail": {}, "cut off": {Fault: testranks.Fault{Kill: true}}, "kill": {Processes: true, Fault: testranks.Fault{Kill: true}},
	} {
		cfg.Size = size
		t.Run(name, func(t *testing.T) {
			faults := testranks.Sweep(t, cfg, func(t *testing.T, r *testranks.Rank) {
				all, err := r.Split(r.Ctx, 0, 0)
				if err == nil {
					_, err = all.AllGather(r.Ctx, nil)
				}
				if err == nil {
					err = r.Barrier(r.Ctx)
				}
				if r.Fault.Step > steps {
					must.Pass(t, err)
				} else {
					wantRank(t, err, r.Fault.Rank)
				}
			})
			if faults != size*steps {
				t.Errorf("%d faults struck", faults)
			}
		})
	}
}

func TestDeathOnAnotherNodeIsNoticedWhileIdle(t *testing.T) {
	t.Parallel()
	cfg := testranks.Config{Size: 3, Nodes: 3, Processes: true, Fault: testranks.Fault{Rank: 2, Step: 2, Kill: true}}
	testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
		must.Pass(t, r.Barrier(r.Ctx))
		if r.Rank() == 1 {
			return // Rank 0 must take over the watch.
		}
		must.Pass(t, r.Step())
		<-r.Done()
		must.Fail(t, r.Err(), group.ErrFailed, "rank 2: it has given no sign of life")
	})
}

func TestRunReturnsTheCause(t *testing.T) {
	cause := errors.New("bad weights")
	err := group.Run(t.Context(), 3, func(ctx context.Context, g *group.Group) error {
		if g.Rank() == 1 {
			return cause
		}
		return g.Barrier(ctx)
	})
	must.Fail(t, err, cause, "rank 1")
	wantRank(t, err, 1)

	err = group.Run(t.Context(), 3, func(ctx context.Context, g *group.Group) error {
		if g.Rank() == 1 {
			g.Fail(errors.New("it closed its device"))
			<-ctx.Done() // Another rank has returned.
			return cause
		}
		return g.Barrier(ctx)
	})
	must.Fail(t, err, cause, "rank 1")

	err = group.Run(t.Context(), 2, func(ctx context.Context, g *group.Group) error {
		if g.Rank() == 1 {
			runtime.Goexit()
		}
		return g.Barrier(ctx)
	}, group.WithTimeout(10*time.Second))
	must.Fail(t, err, nil, "rank 1: its goroutine ended")

	must.Fail(t, group.Run(t.Context(), 0, nil), nil, "cannot have 0 ranks")
	must.Fail(t, group.Run(t.Context(), 1, nil), nil, "nil")
}

func TestNilAndZeroGroups(t *testing.T) {
	for _, g := range []*group.Group{nil, {}} {
		must.Fail(t, g.Barrier(t.Context()), nil, "the group is nil")
		_, err := g.SplitAlong(t.Context(), group.Layout{}, group.TensorParallel)
		must.Fail(t, err, nil, "the group is nil")
		_, err = g.OpenDevice()
		must.Fail(t, err, nil, "the group is nil")
		if !isDone(g) {
			t.Error("Err is not nil, but Done is open")
		}
		g.Fail(nil)
		must.Pass(t, g.Close())
	}
}

func isDone(g *group.Group) bool {
	select {
	case <-g.Done():
		return true
	default:
		return false
	}
}
