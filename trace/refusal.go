package trace

import (
	"iter"
	"math"

	"github.com/gpumem/gpumem/internal/format/inttable"
)

// Refusal is a request that the recorded program was refused, and what it held then.
type Refusal struct {
	Event  int // its index in the trace
	Size   int
	Live   int // bytes, as requested; it leaves out blocks that the trace does not allocate
	Blocks int // that hold them

	_ struct{}
}

// Refusals yields the [AllocateFailure] events in order, with no replay. It yields none if t breaks the rules of a
// [Trace].
func (t *Trace) Refusals() iter.Seq[Refusal] {
	return func(yield func(Refusal) bool) {
		if p, err := newPlan(t); err == nil {
			p.refusals(t)(yield)
		}
	}
}

// refusals takes a plan that does not grant them.
func (p *plan) refusals(t *Trace) iter.Seq[Refusal] {
	return func(yield func(Refusal) bool) {
		if p.failures == 0 {
			return
		}
		sizes := make([]int, p.slots)
		var now Refusal
		for index, next, left := 0, 0, p.failures; left > 0; index++ {
			if next < p.steps.Len() && p.step(next).event == index {
				now.follow(p.step(next), t, sizes)
				next++
			} else if e := t.row(index); e.Action == AllocateFailure {
				now.Event, now.Size = index, e.Size
				if left--; !yield(now) {
					return
				}
			}
		}
	}
}

// follow updates what is live, and the size of the block in each slot.
func (r *Refusal) follow(s step, t *Trace, sizes []int) {
	if s.size == sizeOfEvent {
		sizes[s.slot] = t.size(s.event)
		r.Live, r.Blocks = r.Live+sizes[s.slot], r.Blocks+1
	} else {
		r.Live, r.Blocks = r.Live-sizes[s.slot], r.Blocks-1
	}
}

// grant adds an allocation and its free for each refusal. They go on the stream of the step before, since a log may give
// a refusal no stream.
func (p *plan) grant(t *Trace) {
	old, next, stream := *p, 0, uint32(0)
	p.steps = inttable.Table{}
	copyBefore := func(event int) {
		for ; next < old.steps.Len() && old.step(next).event < event; next++ {
			s := old.step(next)
			p.addStep(s)
			stream = s.stream
		}
	}
	for r := range old.refusals(t) {
		if r.Size == 0 {
			continue
		}
		copyBefore(r.Event)
		p.addStep(step{sizeOfEvent, uint32(old.slots), stream, r.Event})
		p.addStep(step{freeOnOwnStream, uint32(old.slots), stream, r.Event})
		p.slots, p.streams = old.slots+1, max(p.streams, 1)
		p.peakLive = max(p.peakLive, r.Live+min(r.Size, math.MaxInt-r.Live))
	}
	copyBefore(math.MaxInt)
}

// planFor is newPlan for a replay.
func planFor(t *Trace, config ReplayConfig) (*plan, error) {
	p, err := newPlan(t)
	if err == nil && config.GrantRefusals {
		p.grant(t)
	}
	return p, err
}
