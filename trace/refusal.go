package trace

import (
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

// refusals takes a plan that does not grant them.
func (p *plan) refusals(t *Trace) []Refusal {
	if p.failures == 0 {
		return nil
	}
	found, sizes := make([]Refusal, 0, p.failures), make([]int, p.slots)
	var now Refusal
	for index, next := 0, 0; len(found) < p.failures; index++ {
		if next == p.steps.Len() || p.step(next).event != index {
			if e := t.row(index); e.Action == AllocateFailure {
				now.Event, now.Size = index, e.Size
				found = append(found, now)
			}
			continue
		}
		if s := p.step(next); s.size == sizeOfEvent {
			sizes[s.slot] = t.size(index)
			now.Live, now.Blocks = now.Live+sizes[s.slot], now.Blocks+1
		} else {
			now.Live, now.Blocks = now.Live-sizes[s.slot], now.Blocks-1
		}
		next++
	}
	return found
}

// grant adds an allocation and its free for each refusal. They go on the stream of the step before, since a log may give
// a refusal no stream.
func (p *plan) grant(refusals []Refusal) {
	old, next, stream := *p, 0, uint32(0)
	p.steps = inttable.Table{}
	copyBefore := func(event int) {
		for ; next < old.steps.Len() && old.step(next).event < event; next++ {
			s := old.step(next)
			p.addStep(s)
			stream = s.stream
		}
	}
	for _, r := range refusals {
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
	if err != nil {
		return nil, err
	}
	if p.refused = p.refusals(t); config.GrantRefusals {
		p.grant(p.refused)
	}
	return p, nil
}
