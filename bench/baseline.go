package main

import (
	"errors"
	"os"
	"slices"
)

func init() { register("baseline", benchBaseline) }

const turnsPerPool = 30

// benchBaseline times the warm path beside another build of this program, such as the last release's. The first row
// has this build on both sides, and so shows the method's own error.
func benchBaseline(b *bench) error {
	if b.Baseline == "" {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ours, again, baseline := b.twin(us, self), b.twin("the same build", self), b.twin("the baseline", b.Baseline)
	workloads := slices.Concat(b.loadTraces(), []namedTrace{{name: "Churn", workload: churn(1_000, b.scaled(churnPairs), 0)}})
	for i, t := range workloads {
		if i == 0 {
			first, second := b.alternate(ours, again, t.workload)
			b.add(within(t.name+", control", 0, first, second))
		}
		now, before := b.alternate(ours, baseline, t.workload)
		b.add(within(t.name+", against the baseline", 1.02, now, before))
	}
	return nil
}

// alternate times a workload in two twins, a pass each in turn, and returns the turn with the median ratio. Each run
// has new processes, because where a pool's records happen to lie is worth about as much as the target.
func (b *bench) alternate(first, second *peer, w *workload) (figure, figure) {
	var turns [][2]float64
	for range b.Runs {
		more, err := takeTurns([2]*peer{first, second}, w, b.scaled(turnsPerPool))
		if err != nil {
			return failed(first.name, err), failed(second.name, err)
		}
		turns = append(turns, more...)
	}
	return w.medianTurn(first.name, second.name, turns)
}

func takeTurns(sides [2]*peer, w *workload, count int) ([][2]float64, error) {
	loaded := make(chan error, len(sides))
	for _, side := range sides {
		defer side.stop()
		go func() { loaded <- side.load(w) }()
	}
	if err := errors.Join(<-loaded, <-loaded); err != nil {
		return nil, err
	}
	turns := make([][2]float64, count)
	for turn := range turns {
		for _, side := range [...]int{turn % 2, 1 - turn%2} {
			a, err := sides[side].ask("pass")
			if err != nil {
				return nil, err
			}
			turns[turn][side] = a.Nanoseconds[1]
		}
	}
	return turns, nil
}
