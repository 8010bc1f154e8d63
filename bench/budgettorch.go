package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// torchMembers is two workers that take turns, two whose peaks alternate, and one with no gpumem.
type torchMembers struct {
	*bench
	model, peak      int
	forTurns, forTwo *keeper
	takers, peakers  [2]*contestant
	plain            *contestant
}

func (b *bench) addTorchMembers() (err error) {
	t := &torchMembers{bench: b, model: b.scaled(16 * bytesize.GiB), peak: bytesize.RoundUp(b.scaled(8*bytesize.GiB), 8*bytesize.MiB)}
	folder, err := unpackContestant()
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	const besideTheModel = 256 * bytesize.MiB // for cuBLAS and the answer
	if t.forTurns, err = b.newKeeper(t.model + besideTheModel); err != nil {
		return err
	}
	defer t.forTurns.close()
	if t.forTwo, err = b.newKeeper(2 * t.peak * 6 / 10); err != nil {
		return err
	}
	defer t.forTwo.close()

	t.plain = t.newWorker("PyTorch", folder, "", "")
	for i := range 2 {
		t.takers[i], t.peakers[i] = t.newWorker(us, folder, t.forTurns.socket, fmt.Sprint(i)), t.newWorker(us, folder, t.forTwo.socket, fmt.Sprint(i))
	}
	var starting sync.WaitGroup
	for _, c := range slices.Concat(t.takers[:], t.peakers[:], []*contestant{t.plain}) {
		defer c.stop()                       //nolint:gocritic // Each lasts for the whole call.
		starting.Go(func() { _ = c.open() }) // Its first request gives the error.
	}
	starting.Wait()
	err = t.addSwitches()
	t.addPeaks()
	return err
}

func (t *torchMembers) newWorker(who, folder, socket, name string) *contestant {
	const script = "sys.path.insert(0, sys.argv[1]); import member; member.main(*sys.argv[2:])"
	return &contestant{name: who, command: func() *exec.Cmd {
		cmd := t.python(context.Background(), script, folder, t.torchDevice, socket, name)
		cmd.Env = slices.DeleteFunc(cmd.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
		cmd.WaitDelay = time.Second
		return cmd
	}}
}

func (t *torchMembers) addSwitches() error {
	s, err := t.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	pinned, _, err := t.pinnedRates(context.Background(), s, t.model)
	if err != nil {
		return err
	}
	pinned.Value, pinned.Unit = pinned.Value*float64(t.model)/bytesize.GiB, "ms"

	for _, c := range t.takers {
		if _, err := c.ask("load", fields{"size": t.model}); err != nil {
			return err
		}
	}
	name := fmt.Sprintf("Switch between PyTorch workers with %s each, to the first result", bytesize.Format(t.model))
	unchanged, phases := t.timeSwitches(false)
	t.add(within(name, 1.25, unchanged, pinned).noting("%s", phases))
	changed, phases := t.timeSwitches(true)
	t.add(within(name+", both changed", 1.6, changed, pinned).noting("%s", phases))

	moved, err := t.plain.ask("move", fields{"size": t.model})
	peer := figure{Who: ".cpu() and .cuda()", Value: moved.Nanoseconds / 1e6, Unit: "ms", err: err}
	t.add(faster(name+", against moving the models", 20, unchanged, peer))
	if err == nil {
		_, err = t.plain.ask("unload", nil)
	}
	return err
}

var phaseNames = [...]string{"first return", "sleeper empty", "all granted", "turn begun", "result"}

// timeSwitches gives the median, and when each phase ended. The first switch to each side may pin memory, and is left out.
func (t *torchMembers) timeSwitches(change bool) (took figure, phases string) {
	const warmUp = 2
	var ends [len(phaseNames)][]float64
	for i := range warmUp + t.Runs + t.Runs%2 { // an even number, so that worker 1 is awake again at the end
		times, err := t.switchTo(i%2, change)
		if err != nil {
			return failed(us, err), ""
		}
		for phase := range ends {
			ends[phase] = append(ends[phase], times[phase])
		}
	}
	for phase, name := range phaseNames {
		phases += fmt.Sprintf("%s at %.0f ms, ", name, median(ends[phase][warmUp:])/1e6)
	}
	totals := ends[len(ends)-1]
	return milliseconds(us, totals[warmUp:]), fmt.Sprintf("%sslowest %.0f ms, first %.0f ms", phases, slices.Max(totals[warmUp:])/1e6, totals[0]/1e6)
}

func (t *torchMembers) switchTo(worker int, change bool) (ends [len(phaseNames)]float64, err error) {
	waker, sleeper := fmt.Sprint(worker), fmt.Sprint(1-worker)
	before, start := t.forTurns.member(sleeper).Held, clock()
	stop := watchEachMillisecond(func() {
		held := t.forTurns.member(sleeper).Held
		for phase, reached := range [...]bool{held < before-before/1000, held == 0, t.forTurns.member(waker).Held >= t.model} {
			if reached && ends[phase] == 0 {
				ends[phase] = clock() - start
			}
		}
	})
	r, err := t.takers[worker].ask("switch", fields{"change": change})
	stop()
	ends[3], ends[4] = r.Waited, r.Nanoseconds
	return ends, err
}

func watchEachMillisecond(look func()) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			look()
		}
	})
	return func() { cancel(); watching.Wait() }
}

func (t *torchMembers) addPeaks() {
	name := fmt.Sprintf("Two PyTorch workers whose peaks of %s alternate: the most that they hold together", bytesize.Format(t.peak))
	sum, most, next := mebibytes("the sum of the peaks", 2*t.peak), 0, 0
	stop := watchEachMillisecond(func() { most = max(most, t.forTwo.BudgetStatus().Held) })
	times, err := repeat(2+2*t.Runs, func() (float64, error) {
		next++
		r, err := t.peakers[next%2].ask("peak", fields{"size": t.peak, "limit": 0})
		return r.Nanoseconds, err
	})
	if stop(); err != nil {
		t.add(within(name, 0.6, failed(us, err), sum))
		return
	}
	r := within(name, 0.6, mebibytes(us, most), sum).noting("a peak takes %.0f ms", median(times[2:])/1e6)
	switch _, err := t.plain.ask("peak", fields{"size": t.peak, "limit": t.forTwo.budget / 2}); {
	case errors.Is(err, errPeerOutOfMemory):
		r = r.noting("with a fixed half PyTorch runs out")
	case err != nil:
		r.Error = err.Error()
	default:
		r = r.noting("a fixed half is enough for PyTorch too")
	}
	t.add(r)
}
