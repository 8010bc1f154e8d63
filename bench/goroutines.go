package main

import (
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

func init() { register("goroutines", benchGoroutines) }

// Longer than the plain churn, so that waking the goroutines is a negligible part of a pass.
const goroutinePairs = 300_000

func benchGoroutines(b *bench) error {
	const name = "Churn, 8 goroutines on 8 streams"
	workloads := make([]*workload, 8)
	for i := range workloads {
		workloads[i] = churn(1_000, b.scaled(goroutinePairs), uint64(i))
	}
	runtime.GC()
	one := b.together(workloads[:1], true).as("one goroutine")
	b.add(faster(name, 6, b.together(workloads, true), one))
	b.add(faster(name+", until the slowest ends", 0, b.together(workloads, false), one))
	return nil
}

// together runs each workload on its own goroutine, and divides the time by the pairs of all. Throughput is what they
// do while all are running, so it ends with the first; processors of a shared machine differ in pace.
func (b *bench) together(workloads []*workload, endWithFirst bool) figure {
	var times []float64
	err := withPlayers(b.dev, workloads, func(players []*player) (err error) {
		times, err = repeat(1+3*b.Runs, func() (float64, error) { return passTogether(players, endWithFirst) })
		return err
	})
	return workloads[0].result(us, answer{Nanoseconds: times}, err).time
}

// passTogether returns the time that the goroutines take between them for one workload's worth of operations.
func passTogether(players []*player, endWithFirst bool) (float64, error) {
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
	var ended atomic.Bool
	var done atomic.Int64
	start := clock()
	err := all(func(p *player) error {
		const stretch = 1000 // whole pairs
		count := 0
		for ops := range slices.Chunk(p.timed, stretch) {
			if err := p.run(ops); err != nil {
				return err
			}
			if count += len(ops); endWithFirst && ended.Load() {
				break
			}
		}
		ended.Store(true)
		done.Add(int64(count))
		return nil
	})
	elapsed := clock() - start
	if err != nil {
		return 0, err
	}
	return elapsed * float64(len(players[0].timed)) / float64(done.Load()), all((*player).finish)
}
