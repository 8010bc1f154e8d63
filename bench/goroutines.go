package main

import (
	"runtime"

	"golang.org/x/sync/errgroup"
)

func init() { register("goroutines", benchGoroutines) }

// Longer than the plain churn, so that waking the goroutines is a negligible part of a pass.
const goroutinePairs = 300_000

func benchGoroutines(b *bench) error {
	workloads := make([]*workload, 8)
	for i := range workloads {
		workloads[i] = churn(1_000, b.scaled(goroutinePairs), uint64(i))
	}
	runtime.GC()
	b.add(faster("Churn, 8 goroutines on 8 streams", 6, b.together(workloads), b.together(workloads[:1]).as("one goroutine")))
	return nil
}

// together runs each workload on its own goroutine, and divides the time until the last ends by the pairs of all.
func (b *bench) together(workloads []*workload) figure {
	var times []float64
	err := withPlayers(b.dev, workloads, func(players []*player) (err error) {
		times, err = repeat(1+b.Runs, func() (float64, error) { return passTogether(players) })
		return err
	})
	each := workloads[0].result(us, answer{Nanoseconds: times}, err).time
	each.Value /= float64(len(workloads))
	return each
}

func passTogether(players []*player) (float64, error) {
	all := func(step func(*player) error) error {
		var group errgroup.Group
		for _, p := range players {
			group.Go(func() error { return step(p) })
		}
		return group.Wait()
	}
	if err := all(func(p *player) error { return p.run(p.setup) }); err != nil {
		return 0, err
	}
	start := clock()
	if err := all(func(p *player) error { return p.run(p.timed) }); err != nil {
		return 0, err
	}
	elapsed := clock() - start
	return elapsed, all((*player).finish)
}
