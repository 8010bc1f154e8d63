package multicast

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// step is how far some work moves a sequence's count.
type step struct {
	seq   *sequence
	ticks uint32
}

// turn is the CPU's part in queueing work that keeps its state on the device: one call, or a launch of a graph. The
// caller holds the locks of the steps' sequences from begin to the last method.
type turn struct {
	*region
	steps []step // the first comes first in the work
	calls []call

	pausing bool // between begin and the last method; see driver.PauseOtherCalls
}

// begin orders s after the sequences' earlier work, and waits until the siblings are ready. That is only for work which
// leads its launch: siblings may be waiting for an earlier part before they can come to a later one.
func (t *turn) begin(s *core.Stream, leads bool) error {
	for _, st := range t.steps {
		line := s.Timeline()
		if err := cmp.Or(st.seq.followLast(s), t.queueWords(line, t.awaitLastStore(nil, st.seq, line))); err != nil {
			return err
		}
	}
	for _, c := range t.calls {
		if err := t.countCall(c); err != nil {
			return t.fail(err)
		}
	}
	if !t.joint() {
		return nil
	}
	first := t.steps[0].seq
	if leads {
		next := first.count.Load() + 1
		first.announceArrival(next)
		if err := t.awaitArrival(first, next); err != nil {
			return t.fail(err)
		}
	}
	if start := time.Now(); !driver.BeginJointLaunch(func() bool { return t.outOfPatience(start) }) {
		return t.fail(fmt.Errorf("it waited for a call of this process that waits for the whole device: %w", context.DeadlineExceeded))
	}
	if t.pausing = leads && first == &t.barriers && t.siblingsShareGPU && !t.anyUntracked(); t.pausing {
		driver.PauseOtherCalls()
	}
	return nil
}

func (t *turn) joint() bool {
	return slices.ContainsFunc(t.steps, func(st step) bool { return st.seq.heard != nil })
}

// abandon ends a turn whose work could not be queued, which the other ranks are counting on.
func (t *turn) abandon(cause error) error {
	if t.pausing {
		driver.ResumeOtherCalls(func() {})
	}
	if t.joint() {
		driver.EndJointLaunch()
	}
	return t.fail(cause)
}

// announce follows the queueing.
func (t *turn) announce() {
	for _, st := range t.steps {
		st.seq.announceQueued(st.seq.count.Add(st.ticks))
	}
}

// finish waits until the siblings have queued their parts, so that nothing is queued behind a kernel that spins until then.
func (t *turn) finish(s *core.Stream) (err error) {
	if first := t.steps[0]; t.pausing { // A sibling that makes a graph's calls one by one needs the driver between them.
		driver.ResumeOtherCalls(func() { err = t.awaitQueued(first.seq, first.seq.count.Load()-first.ticks+1) })
	}
	if t.joint() {
		for _, st := range t.steps {
			if err == nil {
				err = t.awaitQueued(st.seq, st.seq.count.Load())
			}
		}
		driver.EndJointLaunch()
	}
	end := s.OpenMark() // It must cover launches that nobody reports.
	if !t.untracked.Load() {
		end = s.Timeline().Now()
		end.Fence() // The next stream need not wait for what else is queued here meanwhile.
	}
	for _, st := range t.steps {
		st.seq.last, st.seq.lastStore = end, nil
	}
	return t.failIf(err)
}
