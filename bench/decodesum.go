package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/multicast"
)

// Each sum after the first multiplies a tensor by the number of ranks. So the sums take turns on several tensors, whose
// values start tiny: 50 sums of 8 ranks then leave them finite, and show that each one happened.
const (
	sumTensors, mostSumRounds = 8, 25
	firstSumFactor            = 0x1p-100
)

// timing is a collective's microseconds, and what its memory had chosen.
type timing struct {
	microseconds float64
	info         multicast.Info
}

func (d decode) sumJob(ranks int, bound float64) job {
	name := fmt.Sprintf("All-reduce of %s of bfloat16 in a graph, %d ranks", bytesize.Format(2*d.hidden), ranks)
	return job{name, d.allow(3 * time.Second), func(ctx context.Context, name string) ([]row, error) {
		rounds := min(d.sized(mostSumRounds), mostSumRounds)
		ours, err := runTeam(ctx, d, team{ranks, sumTensors * d.hidden, multicast.Flags}, func(m *member) (timing, error) {
			return m.timeSums(d.hidden, rounds, m.timeGraph)
		})
		if err != nil {
			return nil, err
		}
		byStreamOps, err := runTeam(ctx, d, team{ranks, sumTensors * d.hidden, multicast.StreamOps}, func(m *member) (timing, error) {
			return m.timeSums(d.hidden, rounds, m.time)
		})
		peer := inMicroseconds("stream memory operations, no graph", byStreamOps.microseconds)
		peer.err = err
		r := faster(name, 0, inMicroseconds(us, ours.microseconds), peer)
		r.Verdict = "" // The target does not need the peer.
		r = r.judge(fmt.Sprintf("at most %g us", bound), ours.microseconds <= bound)
		return []row{d.explain(r, "launches and barriers", ours.info, 2*d.hidden)}, nil
	}}
}

// timeSums checks what the last timed run leaves.
func (m *member) timeSums(count, rounds int, timer func(calls int, reset, queue func() error) (float64, error)) (timing, error) {
	t := timing{info: m.m.Info()}
	list, err := m.tensors(count, sumTensors)
	if err != nil {
		return t, err
	}
	x, inputs := list[0], inputValues(m.g.Rank(), sumTensors*count, firstSumFactor)
	reset := func() error { return gpumem.Upload(m.ctx, m.s, x, inputs) }
	t.microseconds, err = timer(sumTensors*rounds, reset, inARow(sumTensors*rounds, func(i int) error {
		part, err := x.At(i % sumTensors)
		if err != nil {
			return err
		}
		return m.m.AllReduce(m.s, part)
	}))
	if err != nil {
		return t, err
	}
	got := make([]dtype.BF16, x.Len())
	if err := gpumem.Download(m.ctx, m.s, got, x); err != nil {
		return t, err
	}
	factor := firstSumFactor * math.Pow(float64(m.g.Size()), float64(2*rounds-1))
	for i, value := range got {
		if want := referenceSum(m.g.Size(), i) * factor; float64(value.Float32()) != want {
			return t, fmt.Errorf("element %d of the sum is %v, and should be %g", i, value, want)
		}
	}
	return t, nil
}
