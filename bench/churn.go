package main

import (
	"errors"
	"runtime"
	"slices"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func init() { register("churn", benchChurn, torchDefault, torchExpandable, driverAsync) }

const churnPairs = 100_000

func benchChurn(b *bench) error {
	const fewName, manyName = "Churn, 1,000 live blocks", "Churn, 10,000 live blocks"
	few, many := churn(1_000, b.scaled(churnPairs), 0), churn(10_000, b.scaled(churnPairs), 0)
	oursFew, oursMany := b.replayInTurns(few, many)

	b.add(faster(fewName, 8, oursFew, b.peers[torchDefault].replay(few, b.Runs).time))
	for _, spec := range []peerSpec{torchExpandable, driverAsync} {
		b.add(faster(fewName, 0, oursFew, b.peers[spec].replay(few, b.Runs).time))
	}
	b.add(atMost(fewName+": Go allocations in a run", 0, b.goAllocations(few)))
	b.add(atMost(fewName+": driver calls in a run", 0, b.driverCalls(few)))

	b.add(within(manyName, 1.5, oursMany, oursFew.as("ours at 1,000")))
	for _, spec := range []peerSpec{torchDefault, driverAsync} {
		b.add(faster(manyName, 0, oursMany, b.peers[spec].replay(many, b.Runs).time))
	}
	return nil
}

// replayInTurns alternates the passes of two workloads, each on a pool of its own, so that the machine's changes of
// pace fall on both.
func (b *bench) replayInTurns(first, second *workload) (figure, figure) {
	var times [2][]float64
	err := withPlayers(b.dev, []*workload{first}, func(one []*player) error {
		return withPlayers(b.dev, []*workload{second}, func(other []*player) error {
			for turn := range 2 * (1 + 3*b.Runs) {
				elapsed, err := [...]*player{one[0], other[0]}[turn%2].pass(clock)
				if err != nil {
					return err
				}
				times[turn%2] = append(times[turn%2], elapsed)
			}
			return nil
		})
	})
	return first.result(us, answer{Nanoseconds: times[0]}, err).time, second.result(us, answer{Nanoseconds: times[1]}, err).time
}

// goAllocations takes the median, because the count is the whole process's and the runtime allocates now and then.
func (b *bench) goAllocations(w *workload) figure {
	var stats runtime.MemStats
	counts, err := meterPasses(b.dev, w, b.Runs, func() float64 {
		runtime.ReadMemStats(&stats)
		return float64(stats.Mallocs)
	})
	if err != nil {
		return failed(us, err)
	}
	return figure{Who: us, Value: median(counts[1:]), Unit: "allocations"}
}

// driverCalls takes the worst warm pass, on a device of its own so that the counting slows no other row.
func (b *bench) driverCalls(w *workload) figure {
	dev, counter, err := testdev.OpenWrapped(b.dev.Info().Name)
	if err != nil {
		return failed(us, err)
	}
	counts, err := meterPasses(dev, w, b.Runs, func() float64 { return float64(counter.Calls()) })
	if err = errors.Join(err, dev.Close()); err != nil {
		return failed(us, err)
	}
	return figure{Who: us, Value: slices.Max(counts[1:]), Unit: "calls"}
}
