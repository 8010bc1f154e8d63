package main

import (
	"context"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/multicast"
)

const fusedName = "Fused sum, residual and norm"

func (d decode) fusedJob(ranks, tokens int, factor float64) job {
	name := fmt.Sprintf("%s in a graph, %s", fusedName, d.shape(ranks, tokens))
	return job{name, d.allow(3 * time.Second), func(ctx context.Context, name string) ([]row, error) {
		want, calls := referenceNorm(ranks, min(tokens, normPeriod), d.hidden), 2*d.sized(100)
		return runTeam(ctx, d, d.normTeam(ranks, tokens), func(m *member) ([]row, error) {
			n, err := m.newNormRig(tokens)
			if err != nil {
				return nil, err
			}
			ours, err := n.timeSteps(n.fused, want, calls)
			if err != nil {
				return nil, err
			}
			peer, err := n.timeSteps(n.apart, want, calls)
			r := faster(name, factor, inMicroseconds(us, ours.microseconds), inMicroseconds("our sum, then one kernel", peer.microseconds))
			return []row{d.explain(r, "launches and barriers", ours.info, n.x.Buffer().Len())}, err
		})
	}}
}

// prefillJob counts the least that must move, over all ranks: each one's input is read and its output written, and one
// residual is read and written between them. A copy reads and writes, so it is of half that.
func (d decode) prefillJob(ranks, tokens int) job {
	name := fmt.Sprintf("%s in a graph, %s, against a copy", fusedName, d.shape(ranks, tokens))
	return job{name, d.allow(5 * time.Second), func(ctx context.Context, name string) ([]row, error) {
		const calls = 4
		size := 2 * tokens * d.hidden
		moved, want := (2*ranks+2)*size, referenceNorm(ranks, min(tokens, normPeriod), d.hidden)
		ours, err := runTeam(ctx, d, d.normTeam(ranks, tokens), func(m *member) (timing, error) {
			n, err := m.newNormRig(tokens)
			if err != nil {
				return timing{}, err
			}
			return n.timeSteps(n.fused, want, calls)
		})
		if err != nil {
			return nil, err
		}
		copied, err := d.timeCopy(ctx, moved/2, calls)
		r := faster(name, 0.7, inMicroseconds(us, ours.microseconds), inMicroseconds("a device copy", copied))
		return []row{d.explain(r.noting("both read and write %s in all", bytesize.Format(moved)), "memory traffic", ours.info, size)}, err
	}}
}

func (d decode) timeCopy(ctx context.Context, size, calls int) (float64, error) {
	return runTeam(ctx, d, team{1, size, multicast.StreamOps}, func(m *member) (float64, error) {
		t, err := m.tensors(size/2, 1, 1)
		if err != nil {
			return 0, err
		}
		fill := func() error { return gpumem.Fill(m.s, t[0], byte(0x3c)) }
		return m.time(calls, fill, inARow(calls, func(int) error { return t[1].CopyFrom(m.s, t[0]) }))
	})
}

// accuracyJob has sizes on each side of a GPU's limits for one-shot and for one launch.
func (d decode) accuracyJob(ranks int) job {
	const most = 131
	name := fmt.Sprintf("%s, 1 to %s", fusedName, d.shape(ranks, most))
	return job{name, d.allow(3 * time.Second), func(ctx context.Context, name string) ([]row, error) {
		want := referenceNorm(ranks, normPeriod, d.hidden)
		total, err := runTeam(ctx, d, d.normTeam(ranks, most), func(m *member) (total accuracy, err error) {
			for _, tokens := range []int{1, normPeriod, most} {
				n, err := m.newNormRig(tokens)
				if err != nil {
					return total, err
				}
				a, err := n.check(n.fused, want)
				if err != nil {
					return total, err
				}
				total = accuracy{max(total.worst, a.worst), max(total.otherRanks, a.otherRanks)}
			}
			return total, nil
		})
		return []row{
			atMost(name+": worst error against float64", mostRounding, figure{Who: us, Value: total.worst, Unit: "ulp"}),
			atMost(name+": ranks with other bits than the first", 0, figure{Who: us, Value: float64(total.otherRanks), Unit: "ranks"}),
		}, err
	}}
}
