package multicast

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// program is a bit of everything, on float32s. Its result depends on every rank's seed.
type program struct {
	*multicastRank
	m                                    *Memory
	seed, small, large, passed, gathered gpumem.Tensor
}

func (p *multicastRank) newProgram(m *Memory) program {
	local := must.Get(m.Local())
	at := func(offset, count int) gpumem.Tensor { return must.Get(TensorAt(local, dtype.Float32, offset, count)) }
	return program{p, m, at(0, 6001), at(6004, 64), at(6101, 6001), at(12_200, 1), at(12_300, p.N)}
}

func (g program) queue(s *gpumem.Stream) error {
	next, previous := g.neighbours()
	first := must.Get(g.seed.Slice(0, 1))
	return errors.Join(
		g.small.CopyFrom(s, must.Get(g.seed.Slice(0, g.small.Len()))), g.m.AllReduce(s, g.small), g.m.AllReduce(s, g.small),
		g.large.CopyFrom(s, g.seed), g.m.AllReduce(s, g.large),
		must.Get(TensorAt(must.Get(g.m.Peer(next)), dtype.Float32, 12_200, 1)).CopyFrom(s, first), g.m.Signal(s, next), g.m.Wait(s, previous),
		must.Get(g.gathered.Slice(g.Me, 1)).CopyFrom(s, g.passed), g.m.AllGather(s, g.gathered),
		g.m.Broadcast(s, g.passed, g.N-1), g.m.Barrier(s))
}

// round seeds the program, has run queue it on s, and checks the results.
func (g program) round(s *gpumem.Stream, round int, run func() error) {
	g.Helper()
	seed := func(rank int) float32 { return float32(100*round + (rank+g.N)%g.N) }
	g.OK(errors.Join(gpumem.Fill(s, g.seed, seed(g.Me)), run()))
	var sum float32
	var gathered []float32
	for rank := range g.N {
		sum, gathered = sum+seed(rank), append(gathered, seed(rank-1))
	}
	for name, c := range map[string]struct {
		x    gpumem.Tensor
		want []float32
	}{
		"small sum": {g.small, []float32{sum * float32(g.N)}}, "large sum": {g.large, []float32{sum}},
		"gather": {g.gathered, gathered}, "broadcast": {g.passed, []float32{seed(g.N - 2)}},
	} {
		got := make([]float32, c.x.Len())
		if g.OK(gpumem.Download(g.Ctx, s, got, c.x)); !slices.Equal(slices.Compact(got), c.want) {
			g.Fatalf("in round %d the %s is %v, want %v", round, name, slices.Compact(got), c.want)
		}
	}
}

// checkReplays has one rank after another make the calls that the others replay.
func (p *multicastRank) checkReplays(m *Memory) {
	g, streams := p.newProgram(m), []*gpumem.Stream{p.S, p.NewStream()}
	p.OK(errors.Join(m.Barrier(p.S), p.S.Sync(p.Ctx)))
	var graph *gpumem.Graph
	for round := range p.N + 3 {
		if round == min(p.Me, 1) { // So at first some ranks still count on the CPU.
			graph = must.Get(p.S.Capture(func() error { return g.queue(p.S) }))
		}
		s := streams[(round+p.Me)%2]
		g.round(s, round, func() error {
			if graph == nil || round == p.Me+1 {
				return g.queue(s)
			}
			return graph.Launch(s)
		})
	}
	p.OK(graph.Close())
}

func eachBarrier(t *testing.T, size int, fn func(*multicastRank, Option)) {
	for _, kind := range []BarrierKind{Flags, StreamOps} {
		t.Run(kind.String(), func(t *testing.T) {
			play(t, testranks.Config{Size: size}, func(p *multicastRank) { fn(p, WithBarrier(kind)) })
		})
	}
}

// Nothing but the library orders these sums, which do not commute with the broadcast.
func TestBranchesAndStreamsTakeTurns(t *testing.T) {
	eachBarrier(t, 2, func(p *multicastRank, kind Option) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{4096}, kind)
		p.OK(err)
		side, fork, join := p.NewStream(), must.Get(p.Dev.NewEvent()), must.Get(p.Dev.NewEvent())
		graph := must.Get(p.S.Capture(func() error {
			return errors.Join(p.S.Record(fork), side.Wait(fork), m.Broadcast(side, x, 1), m.AllReduce(p.S, x), m.AllReduce(side, x),
				side.Record(join), p.S.Wait(join))
		}))
		resume := testdev.Stall(p.TB, p.S)
		p.OK(errors.Join(gpumem.Fill(p.S, x, float32(p.Me+2)), graph.Launch(p.S), m.AllReduce(side, x), graph.Launch(side)))
		p.isHeldBack(side, resume)
		p.On(side).Holds(x.Buffer(), encoded(dtype.Float32, slices.Repeat([]float32{3 * 4 * 2 * 4}, x.Len())))
		p.OK(errors.Join(graph.Close(), m.Close(p.Ctx)))
	})
}

func TestBarriersAndSumsKeepOrderAcrossStreams(t *testing.T) {
	eachBarrier(t, 2, func(p *multicastRank, kind Option) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{1}, kind)
		p.OK(err)
		other, sum := p.NewStream(), func(s *gpumem.Stream) error { return m.AllReduce(s, x) }
		for i, calls := range [][2]func(*gpumem.Stream) error{{sum, m.Barrier}, {m.Barrier, sum}} {
			resume := testdev.Stall(p.TB, p.S)
			p.OK(gpumem.Fill(p.S, x, float32(i+1)), calls[0](p.S), calls[1](other))
			p.isHeldBack(other, resume)
			p.On(other).Holds(x.Buffer(), encoded(dtype.Float32, []float32{float32(2 * (i + 1))}))
			p.OK(p.Barrier(p.Ctx))
		}
		p.OK(m.Close(p.Ctx))
	})
}

func TestGraphsThatUseMemoriesInOppositeOrders(t *testing.T) {
	play(t, testranks.Config{Size: 1}, func(p *multicastRank) {
		a, b := p.alloc(64), p.alloc(64)
		var launchers errgroup.Group
		for _, order := range [][2]*Memory{{a, b}, {b, a}} {
			s := p.NewStream()
			graph := must.Get(s.Capture(func() error { return errors.Join(order[0].Signal(s, 0), order[1].Signal(s, 0)) }))
			launchers.Go(func() (err error) {
				for i := 0; i < 2000 && err == nil; i++ {
					err = graph.Launch(s)
				}
				return errors.Join(err, graph.Close())
			})
		}
		p.OK(launchers.Wait(), a.Close(p.Ctx), b.Close(p.Ctx))
	})
}

func encoded(t dtype.Type, values []float32) []byte {
	data := make([]byte, must.Get(t.Size(len(values))))
	must.Do(dtype.Encode(data, t, values))
	return data
}

func TestDifferentGraphsFailOnAllRanks(t *testing.T) {
	eachBarrier(t, 2, func(p *multicastRank, kind Option) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{8}, kind)
		p.OK(err)
		graph := must.Get(p.S.Capture(func() error {
			return errors.Join(m.AllReduce(p.S, x), m.AllReduce(p.S, must.Get(x.Slice(0, 4+p.Me))), m.AllReduce(p.S, x))
		}))
		_ = p.Barrier(p.Ctx) // A quicker rank cannot have failed the group yet, but both may.
		p.Fails(errors.Join(graph.Launch(p.S), p.S.Sync(p.Ctx)), group.ErrMismatch, "call 2")
		p.Fails(graph.Launch(p.S), group.ErrMismatch)
		p.OK(graph.Close())
		p.Fails(m.Close(p.Ctx), group.ErrFailed)
	})
}

// captureUnseen captures as an engine does, with the driver alone. It returns a function that launches on p.S.
func (p *multicastRank) captureUnseen(queue func(*gpumem.Stream) error) (launch func() error) {
	dev, lent := (*core.Device)(p.Dev), p.NewStream()
	s, drv, handle := must.Get(dev.AdoptEngineStream(lent.Handle())), dev.Driver(), driver.Stream(lent.Handle())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	p.OK(drv.BeginCapture(handle))
	p.OK(queue((*gpumem.Stream)(s)))
	graph := must.Get(drv.EndCapture(handle))
	s.Timeline().NoteUnused()
	p.OK(s.Close())
	p.Cleanup(func() { _ = drv.DestroyGraph(graph) }) // The device may have been lost.
	return func() error { return drv.LaunchGraph(graph, driver.Stream(p.S.Handle())) }
}

func TestGraphsThatAnEngineLaunches(t *testing.T) {
	for _, kind := range []BarrierKind{Flags, StreamOps} {
		t.Run(kind.String(), func(t *testing.T) {
			play(t, testranks.Config{Size: 2, Processes: testdev.OnGPU}, func(p *multicastRank) {
				m := p.alloc(blockSize, WithBarrier(kind), nearWrap(0))
				g := p.newProgram(m)
				g.round(p.S, 0, func() error { return g.queue(p.S) })
				launch := p.captureUnseen(g.queue)
				for round := 1; round < 5; round++ {
					if round == p.Me+2 {
						g.round(p.S, round, func() error { return g.queue(p.S) })
					} else {
						g.round(p.S, round, launch)
					}
				}
				// Only the device knows that two signals are still to be waited for.
				signal := p.captureUnseen(func(s *gpumem.Stream) error { return m.Signal(s, 1-p.Me) })
				p.OK(errors.Join(signal(), signal(), p.S.Sync(p.Ctx), m.Resize(p.Ctx, 100)))
				p.OK(errors.Join(m.Wait(p.S, 1-p.Me), m.Wait(p.S, 1-p.Me), p.S.Sync(p.Ctx)))
				if p.Me == 0 {
					p.OK(m.Wait(p.S, 1))
					p.StillWaits(p.S)
				}
				if p.OK(p.Barrier(p.Ctx)); p.Me == 1 {
					p.OK(m.Signal(p.S, 0))
				}
				p.OK(m.Close(p.Ctx))
			})
		})
	}
}

func TestKernelsFindAMismatchThatTheCPUCannotSee(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{8}, WithBarrier(Flags))
		p.OK(errors.Join(err, gpumem.Fill(p.S, x, float32(1))))
		launch := p.captureUnseen(func(s *gpumem.Stream) error { return m.AllReduce(s, must.Get(x.Slice(0, 4+4*p.Me))) })
		p.OK(errors.Join(p.S.Sync(p.Ctx), p.Barrier(p.Ctx), launch()))
		p.Fails(p.S.Sync(p.Ctx), group.ErrMismatch, "different collectives")
		p.Fails(m.Close(p.Ctx), group.ErrFailed)
	})
}

// dieInAReplay has the last rank die when its launches are queued and the others' are under way. They return what their
// streams report.
func (p *multicastRank) dieInAReplay(die func(), opts ...Option) error {
	m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{1 << 16}, opts...)
	p.OK(err)
	next, previous := p.neighbours()
	graph := must.Get(p.S.Capture(func() (err error) {
		for i := 0; i < 40 && err == nil; i++ {
			err = errors.Join(m.AllReduce(p.S, must.Get(x.Slice(0, 1<<(i%17)))), m.Signal(p.S, next), m.Wait(p.S, previous))
		}
		return err
	}))
	defer graph.Close()
	p.OK(errors.Join(graph.Launch(p.S), p.S.Sync(p.Ctx), p.Barrier(p.Ctx)))
	if p.Me == p.N-1 {
		defer testdev.Stall(p.TB, p.S)()
	}
	p.OK(errors.Join(graph.Launch(p.S), graph.Launch(p.S)))
	if _ = p.Barrier(p.Ctx); p.Me == p.N-1 { // It may have died by the barrier's end.
		time.Sleep(20 * time.Millisecond)
		die()
		return group.ErrFailed
	}
	return p.S.Sync(p.Ctx)
}

func TestARankDiesInAReplay(t *testing.T) {
	eachBarrier(t, 3, func(p *multicastRank, kind Option) { p.Fails(p.dieInAReplay(p.crash, kind), group.ErrFailed) })
	const step = 1000
	cfg := testranks.Config{Size: 2, Processes: true, Fault: testranks.Fault{Rank: 1, Step: step, Kill: true}}
	for _, kind := range []BarrierKind{Flags, StreamOps} {
		for _, fault := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, " in processes, fault ", fault), func(t *testing.T) {
				play(t, cfg, func(p *multicastRank) {
					die := func() {
						for range step {
							_ = p.Step()
						}
					}
					if !fault {
						p.Fails(p.dieInAReplay(die, WithBarrier(kind)), group.ErrFailed, "rank 1")
						return
					}
					p.Dev = must.Get(gpumem.Open("")) // Closing a lost device is an error.
					p.S = must.Get(p.Dev.NewStream())
					p.Fails(p.dieInAReplay(die, WithBarrier(kind), WithDeviceFault()), nil)
					p.Fails((*core.Device)(p.Dev).Driver().Latch().Err(), gpumem.ErrDeviceLost)
				})
			})
		}
	}
}
