package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/multicast"
)

// A token is 2 KiB, and a block has room for tensors of 4 MiB, which is beyond both of a GPU's limits.
const replayWidth, replayTokens = 1024, 2048

// replayCase is one graph's collective: a sum of x, or a norm.
type replayCase struct {
	norm                     bool
	x, out, residual, weight gpumem.Tensor
}

func (c replayCase) queue(m *member) error {
	if c.norm {
		return m.m.AllReduceNorm(m.s, c.out, c.x, multicast.Norm{Weight: c.weight, Residual: c.residual, Epsilon: normEpsilon})
	}
	return m.m.AllReduce(m.s, c.x)
}

// replayPlan is a run of replays, which stops early if it has taken its budget.
type replayPlan struct {
	ranks, replays int
	budget         time.Duration
	collective     func(replayCase, *member) error // Tests plant a fault here.
}

// replayTally counts a wrong result once for each rank that has it.
type replayTally struct {
	replays, wrong, graphs, largest int
	took                            time.Duration
}

func (d decode) replayJob(ranks, replays int) job {
	name := fmt.Sprintf("Wrong results in %d replays of sums and norms, %d ranks delayed at random", replays, ranks)
	return job{name, d.allow(8 * time.Second), func(ctx context.Context, name string) ([]row, error) {
		t, err := d.runReplays(ctx, replayPlan{ranks, replays, d.allow(6 * time.Second), replayCase.queue})
		r := atMost(name, 0, figure{Who: us, Value: float64(t.wrong), Unit: "results"})
		if t.replays < replays && r.Verdict == met {
			r.Verdict = notMeasured
		}
		return []row{r.noting("%d were checked in %.1f s, of %d graphs of up to %d KiB", t.replays, t.took.Seconds(), t.graphs, t.largest>>10)}, err
	}}
}

func (d decode) runReplays(ctx context.Context, plan replayPlan) (replayTally, error) {
	code, err := loadReplayKernels(d.dev)
	if err != nil {
		return replayTally{}, err
	}
	return runTeam(ctx, d, team{plan.ranks, (3*replayTokens + 2) * replayWidth, multicast.Flags}, func(m *member) (t replayTally, err error) {
		all, err := m.tensors(replayWidth, replayTokens, replayTokens, replayTokens, 1, 1)
		if err != nil {
			return t, err
		}
		cases, err := m.replayCases(all[0], all[1], all[2], all[3])
		if err != nil {
			return t, err
		}
		c := replayChecker{m, code, all[4].Buffer()}
		if err := c.proveItself(cases[:2]); err != nil {
			return t, err
		}
		return c.replay(cases, plan)
	})
}

// replayCases is a sum and a norm of each size: small ones, and those on each side of the memory's limits.
func (m *member) replayCases(x, out, residual, weight gpumem.Tensor) (cases []replayCase, err error) {
	const token = 2 * replayWidth
	sizes := []int{1, 3, 8}
	for _, limit := range []int{m.m.Info().OneShotLimit, m.m.Info().OneLaunchLimit} {
		if limit < math.MaxInt {
			sizes = append(sizes, max(limit/token, 1), limit/token+1)
		}
	}
	slices.Sort(sizes)
	for _, tokens := range slices.Compact(sizes) {
		x, xErr := x.Slice(0, tokens)
		out, outErr := out.Slice(0, tokens)
		residual, residualErr := residual.Slice(0, tokens)
		if err := errors.Join(xErr, outErr, residualErr); err != nil {
			return nil, err
		}
		cases = append(cases, replayCase{false, x, out, residual, weight}, replayCase{true, x, out, residual, weight})
	}
	return cases, gpumem.Fill(m.s, weight, dtype.ToBF16(1))
}

// proveItself replays cases with no collective, each of which the check must count.
func (c replayChecker) proveItself(cases []replayCase) error {
	nothing := func(replayCase, *member) error { return nil }
	t, err := c.replay(cases, replayPlan{replays: len(cases), collective: nothing})
	if want := len(cases) * c.g.Size(); err == nil && t.wrong != want {
		err = fmt.Errorf("the check found %d of %d planted faults", t.wrong, want)
	}
	return err
}

// replay launches every case's graph once in each round, in a new order.
func (c replayChecker) replay(cases []replayCase, plan replayPlan) (t replayTally, err error) {
	launches := make([]func() error, len(cases))
	for i, one := range cases {
		graph, launch, err := c.capture(one, func() error { return plan.collective(one, c.member) })
		if err != nil {
			return t, err
		}
		defer graph.Close()
		launches[i], t.largest = launch, max(t.largest, one.x.Buffer().Len())
	}
	if err := c.state.Fill(c.s, 0); err != nil {
		return t, err
	}
	const betweenLooks = 1000
	order, start := rand.New(rand.NewPCG(1, 2)), time.Now() // the same order on every rank
	for late := false; t.replays < plan.replays && !late; {
		if t.replays%len(launches) == 0 {
			order.Shuffle(len(launches), func(i, j int) { launches[i], launches[j] = launches[j], launches[i] })
		}
		if rand.IntN(2000) == 0 { // The kernels add short delays, far more often.
			time.Sleep(rand.N(time.Millisecond))
		}
		if err := launches[t.replays%len(launches)](); err != nil {
			return t, err
		}
		if t.replays++; t.replays%betweenLooks == 0 {
			all, err := gatherFrom(c.member, time.Since(start) > plan.budget)
			if err != nil {
				return t, err
			}
			late = slices.Contains(all, true)
		}
	}
	t.wrong, err = c.countWrong(t.replays)
	t.graphs, t.took = len(cases), time.Since(start)
	return t, err
}
