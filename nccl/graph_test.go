package nccl_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

// replayer is a graph, ours or another library's.
type replayer struct {
	launch func(*gpumem.Stream) error
	close  func() error
}

type capturer func(g *commRank, queue func() error) replayer

var capturers = map[string]capturer{"own": (*commRank).capture, "foreign": (*commRank).captureAsLibrary}

func (g *commRank) capture(queue func() error) replayer {
	g.Helper()
	graph, err := g.S.Capture(queue)
	g.OK(err)
	return replayer{graph.Launch, graph.Close}
}

func (g *commRank) driver() driver.Device { return (*core.Device)(g.Dev).Driver() }

func (g *commRank) captureInDriver(queue func() error) driver.Graph {
	g.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	g.OK(g.driver().BeginCapture(driver.Stream(g.S.Handle())))
	queueErr := queue()
	graph, err := g.driver().EndCapture(driver.Stream(g.S.Handle()))
	g.OK(queueErr, err)
	return graph
}

func (g *commRank) captureAsLibrary(queue func() error) replayer {
	g.Helper()
	keeper, err := g.S.BeginForeignCapture()
	g.OK(err)
	theirs := g.captureInDriver(queue)
	g.OK(keeper.End())
	return replayer{
		launch: func(s *gpumem.Stream) error {
			if err := keeper.Use(s); err != nil {
				return err
			}
			return g.driver().LaunchGraph(theirs, driver.Stream(s.Handle()))
		},
		close: func() error { return errors.Join(g.driver().DestroyGraph(theirs), keeper.Close()) },
	}
}

func (g *commRank) summing(x gpumem.Tensor) func() error {
	return func() error { return g.queue(nccl.AllReduce(x, x, nccl.Sum)) }
}

func inRound(round int) func(rank int) func(int) float32 {
	return func(rank int) func(int) float32 {
		return func(i int) float32 { return input(rank)(i) + float32(round) }
	}
}

// checkReplays sums through a temporary and passes a tensor round the ring, with direct calls between the replays.
func (g *commRank) checkReplays(capture capturer, count int, warm bool) {
	x, sum, passed := g.tensor(dtype.Float32, count, zero), g.tensor(dtype.Float32, count, zero), g.tensor(dtype.Float32, count, zero)
	direct, last := g.tensor(dtype.Float32, count, zero), (g.Me+g.N-1)%g.N
	ctx, cancel := context.WithCancel(g.Ctx)
	step := func() error {
		partial, err := g.Dev.Allocator(gpumem.GPU).NewTensor(g.S, dtype.Float32, count)
		if err != nil {
			return err
		}
		return errors.Join(
			g.comm.Queue(ctx, g.S, nccl.AllReduce(partial, x, nccl.Sum)),
			sum.Buffer().CopyFrom(g.S, partial.Buffer()), partial.Free(),
			g.comm.Queue(ctx, g.S, nccl.Send(x, (g.Me+1)%g.N), nccl.Recv(passed, last)))
	}
	if warm {
		g.OK(step(), g.S.Sync(g.Ctx))
	}
	graph := capture(g, step)
	cancel() // It covered only the capture.
	other := g.NewStream()
	for round := range 4 {
		values, s := inRound(round), []*gpumem.Stream{g.S, other}[round%2]
		g.set(x, values(g.Me))
		g.OK(g.S.Sync(g.Ctx), graph.launch(s), g.queue(nccl.AllReduce(direct, x, nccl.Max)), graph.launch(s), s.Sync(g.Ctx))
		g.expect("replayed sum", sum, g.reduced(nccl.Sum, values))
		g.expect("replayed receive", passed, values(last))
		g.expect("direct maximum", direct, g.reduced(nccl.Max, values))
	}
	g.Fails(g.comm.Close(g.Ctx), gpumem.ErrBusy, "1 open graph")
	g.OK(graph.launch(g.S), graph.close()) // Close must wait for this one.
}

func TestReplaysMixWithDirectCalls(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	for name, capture := range capturers {
		t.Run(name, func(t *testing.T) {
			m.run(t, 3, func(g *commRank) {
				g.checkReplays(capture, 100, false)
				g.OK(g.comm.Close(g.Ctx), g.S.Sync(g.Ctx))
			})
		})
	}
}

func TestAPoolsGraphsCaptureDoAndBranches(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	m.run(t, 2, func(g *commRank) {
		x, y := g.tensor(dtype.Float32, 8, input(g.Me)), g.tensor(dtype.Float32, 8, input(g.Me))
		lib, pool, side := must.Get(libnccl.Load(m.Path)), must.Get(g.Dev.NewGraphPool()), g.NewStream()
		event := must.Get(g.Dev.NewEvent())
		forked, err := pool.Capture(g.S, func() error {
			return errors.Join(g.S.Record(event), side.Wait(event),
				g.comm.Queue(g.Ctx, side, nccl.AllReduce(x, x, nccl.Sum)), side.Record(event), g.S.Wait(event))
		})
		g.OK(err)
		own, err := pool.Capture(g.S, func() error {
			sum := libnccl.Transfer{Dst: g.Ptr(y), Src: g.Ptr(y), Count: 8, Type: libnccl.Float32}
			stream := g.S.Handle()
			return g.comm.Do(g.Ctx, g.S, func(comm uintptr) error { return lib.Queue(libnccl.Comm(comm), stream, sum) })
		})
		g.OK(err)
		g.expect("before any launch", y, input(g.Me))
		g.OK(own.Launch(side), forked.Launch(g.S))
		g.expect("the branch's sum", x, g.reduced(nccl.Sum, input))
		g.expect("the sum of Do", y, g.reduced(nccl.Sum, input))
		g.Fails(g.comm.Close(g.Ctx), gpumem.ErrBusy, "2 open graphs")
		g.OK(own.Close(), forked.Close(), pool.Close(), g.comm.Close(g.Ctx))
	})
}

// strandReplay leaves rank 0 inside a replay that rank 1 never joins.
func (g *commRank) strandReplay(capture capturer) replayer {
	x := g.tensor(dtype.Float32, 1000, input(g.Me))
	g.OK(g.summing(x)())
	g.expect("sum", x, g.reduced(nccl.Sum, input))
	graph := capture(g, g.summing(x))
	if g.OK(graph.launch(g.S), g.S.Sync(g.Ctx)); g.Me == 0 {
		g.OK(graph.launch(g.S))
	}
	if err := g.Barrier(g.Ctx); !errors.Is(err, group.ErrFailed) {
		g.OK(err)
	}
	return graph
}

// checkReplayFails waits for the stream while the graph is open, which keeps NCCL's abort from returning.
func (g *commRank) checkReplayFails(graph replayer, cause string) {
	g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "work was aborted", cause)
	g.Fails(graph.launch(g.NewStream()), group.ErrFailed, "NCCL work in the graph")
	g.Fails(g.comm.Close(g.Ctx), gpumem.ErrBusy, "open graph")
}

func (g *commRank) checkDeathAbortsReplay(capture capturer) {
	graph := g.strandReplay(capture)
	if g.Step() == nil {
		g.checkReplayFails(graph, "") // NCCL or the group may be the first to notice.
	}
	g.OK(graph.close())
}

// runWithTimeout runs two ranks whose group has a timeout of a second.
func (m machine) runWithTimeout(t *testing.T, fn func(*commRank)) error {
	return group.Run(t.Context(), 2, func(ctx context.Context, ranks *group.Group) error {
		g := newCommRank(t, &testranks.Rank{Group: ranks, Ctx: context.WithoutCancel(ctx)}, m.open(t, ranks.Rank()), m.Path)
		must.Pass(t, g.connect())
		fn(g)
		return ranks.Err()
	}, group.WithTimeout(time.Second))
}

func TestReplaysThatCannotFinishAreAborted(t *testing.T) {
	t.Parallel()
	m := newMachine(t, standin.NCCLConfig{})
	for name, capture := range capturers {
		t.Run(name+"/death", func(t *testing.T) {
			struck := testranks.Run(t, deathAfterStrand, func(t *testing.T, r *testranks.Rank) {
				g := newCommRank(t, r, m.open(t, r.Rank()), m.Path)
				must.Pass(t, g.connect())
				g.checkDeathAbortsReplay(capture)
			})
			if !struck {
				t.Error("no rank died")
			}
		})
		t.Run(name+"/connection", func(t *testing.T) {
			m.run(t, 2, func(g *commRank) {
				graph := g.strandReplay(capture)
				if g.Me == 0 {
					m.Disconnect(0)
					g.checkReplayFails(graph, "remote process exited")
				}
				<-g.Done()
				g.OK(graph.close())
			})
		})
		t.Run(name+"/timeout", func(t *testing.T) {
			err := m.runWithTimeout(t, func(g *commRank) {
				graph := g.strandReplay(capture)
				if <-g.Done(); g.Me == 0 {
					g.checkReplayFails(graph, "timeout of 1s")
				}
				g.OK(graph.close())
			})
			must.Fail(t, err, context.DeadlineExceeded, "timeout of 1s")
		})
		t.Run(name+"/closed graph", func(t *testing.T) {
			m.run(t, 2, func(g *commRank) {
				if g.OK(g.strandReplay(capture).close()); g.Me == 0 {
					m.Disconnect(0)
					g.Fails(g.S.Sync(g.Ctx), group.ErrFailed, "work was aborted")
				}
				<-g.Done()
			})
		})
	}
}

func TestAnAbortInsideACaptureDoesNotWaitForIt(t *testing.T) {
	t.Parallel()
	newMachine(t, standin.NCCLConfig{}).run(t, 1, func(g *commRank) {
		x := g.tensor(dtype.Float32, 8, zero)
		graph := g.capture(func() error {
			g.OK(g.summing(x)())
			g.Fails(g.comm.Do(g.Ctx, g.S, func(uintptr) error { return errors.New("it gave up") }), group.ErrFailed, "it gave up")
			return nil
		})
		g.Fails(graph.launch(g.S), group.ErrFailed, "it gave up")
		g.OK(g.S.Sync(g.Ctx), graph.close(), g.comm.Close(g.Ctx))
	})
}

func TestAFailedCaptureLeavesTheCommunicatorFree(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		x, failure := g.tensor(dtype.Float32, 8, zero), errors.New("a later step")
		_, err := g.S.Capture(func() error { return errors.Join(g.summing(x)(), failure) })
		g.Is(err, failure)
		g.checkBroadcast()
		g.OK(g.comm.Close(g.Ctx))
	})
}

func TestADeviceClosesOnlyItsOwnGraphs(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		x := g.tensor(dtype.Float32, 8, zero)
		theirs := g.captureAsLibrary(g.summing(x))
		g.Fails(g.Dev.Close(), gpumem.ErrBusy, "ForeignGraph")
		ours := g.capture(g.summing(x))
		g.OK(theirs.close(), ours.launch(g.S), x.Free(), g.Dev.Close())
		g.Is(ours.launch(g.S), gpumem.ErrClosed)
		g.Is(g.comm.Err(), gpumem.ErrClosed)
	})
}

func TestCloseGivesUpOnAGraphThatOutlivesItsKeeper(t *testing.T) {
	t.Parallel()
	m := newMachine(t, standin.NCCLConfig{})
	err := m.runWithTimeout(t, func(g *commRank) {
		x, keeper := g.tensor(dtype.Float32, 8, zero), must.Get(g.S.BeginForeignCapture())
		theirs := g.captureInDriver(g.summing(x))
		g.OK(keeper.Close(), g.Barrier(g.Ctx))
		g.Fails(g.comm.Close(g.Ctx), nil, "destroy the other library's graphs")
		g.OK(g.driver().DestroyGraph(theirs))
	})
	must.Fail(t, err, context.DeadlineExceeded, "timeout of 1s")
	// The aborts can now finish. If they do not, the stand-in fails the test.
	for deadline := time.Now().Add(30 * time.Second); m.Communicators() > 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

func TestAGraphKeepsRegistrations(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		x, y := g.windowTensor(8), g.windowTensor(8)
		earlier := must.Get(g.comm.RegisterWindow(g.Ctx, x.Buffer()))
		graph := g.capture(g.summing(x))
		later := must.Get(g.comm.RegisterWindow(g.Ctx, y.Buffer()))
		g.Fails(earlier.Close(g.Ctx), gpumem.ErrBusy, "graph")
		g.OK(later.Close(g.Ctx))
		if err := g.Barrier(g.Ctx); g.Me == 0 {
			g.OK(err)
			g.Fail(errors.New("it gave up"))
		}
		<-g.Done()
		g.Fails(earlier.Close(g.Ctx), gpumem.ErrBusy, "graph")
		g.OK(later.Close(g.Ctx), graph.close(), earlier.Close(g.Ctx))
	})
}

func TestCapturesThatAreRefused(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	refused := func(g *commRank, x gpumem.Tensor, want error, text string) {
		g.Fails(g.summing(x)(), want, text)
		g.Fails(g.comm.Do(g.Ctx, g.S, func(uintptr) error { return errors.New("it was called") }), want, text)
	}
	t.Run("unannounced", func(t *testing.T) {
		m.run(t, 2, func(g *commRank) {
			x := g.tensor(dtype.Float32, 8, zero)
			g.OK(g.driver().DestroyGraph(g.captureInDriver(func() error { refused(g, x, gpumem.ErrCapturing, ""); return nil })))
			g.checkBroadcast()
		})
	})
	t.Run("not begun", func(t *testing.T) {
		m.run(t, 2, func(g *commRank) {
			x, keeper := g.tensor(dtype.Float32, 8, zero), must.Get(g.S.BeginForeignCapture())
			refused(g, x, nil, "the other library is not capturing")
			g.OK(keeper.Close())
			g.checkBroadcast()
		})
	})
	t.Run("on one rank", func(t *testing.T) {
		m.run(t, 2, func(g *commRank) {
			x := g.tensor(dtype.Float32, 8, zero)
			sum := func() error { g.Fails(g.summing(x)(), group.ErrMismatch, "captured in a graph"); return nil }
			if g.Me == 0 {
				g.OK(g.capture(sum).close())
			} else {
				g.OK(sum())
			}
		}, nccl.WithChecks())
	})
	t.Run("with registration", func(t *testing.T) {
		t.Setenv("NCCL_GRAPH_REGISTER", "1")
		newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
			x := g.tensor(dtype.Float32, 8, zero)
			g.OK(g.capture(func() error { refused(g, x, errors.ErrUnsupported, "unset $NCCL_GRAPH_REGISTER"); return nil }).close())
			g.checkBroadcast()
		})
	})
}

func TestALaunchOverlapsNoOtherGoroutinesWork(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
		during := make(chan func(), 1)
		dev, drv, err := testdev.OpenWith("cuda:0", testdev.Options{Library: m.cuda.Path}, nil)
		must.Pass(t, err)
		t.Cleanup(func() { must.Pass(t, dev.Close()) })
		drv.FailWhen(func(method string) error {
			if method == "LaunchGraph" && len(during) > 0 {
				(<-during)()
			}
			return nil
		})
		g := newCommRank(t, r, dev, m.Path)
		g.OK(g.connect())
		x, y, other := g.tensor(dtype.Float32, 4, zero), g.tensor(dtype.Float32, 4, zero), g.NewStream()
		first, second := g.capture(g.summing(x)), g.capture(g.summing(y))
		g.Sync(g.S)
		for name, work := range map[string]func() error{
			"call":   func() error { return g.comm.Queue(g.Ctx, other, nccl.AllReduce(y, y, nccl.Sum)) },
			"launch": func() error { return second.launch(other) },
		} {
			queued := make(chan error, 1)
			during <- func() {
				go func() { queued <- work() }()
				if time.Sleep(50 * time.Millisecond); len(queued) > 0 {
					t.Errorf("a %s was queued in the middle of a launch", name)
				}
			}
			g.OK(first.launch(g.S), <-queued)
			g.Sync(g.S, other)
		}
		g.OK(first.close(), second.close())
	})
}
