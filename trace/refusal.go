package trace

import (
	"math"
	"slices"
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
func (p *plan) refusals(t *Trace) (found []Refusal) {
	var sizes []int // by slot
	var now Refusal
	next := 0
	for index := range t.Events {
		if t.Events[index].Action != AllocateFailure {
			continue
		}
		if sizes == nil {
			sizes = make([]int, p.slots)
		}
		for ; next < len(p.steps) && p.sources[next] < index; next++ {
			if s := p.steps[next]; s.size > 0 {
				sizes[s.slot], now.Live, now.Blocks = s.size, now.Live+s.size, now.Blocks+1
			} else {
				now.Live, now.Blocks = now.Live-sizes[s.slot], now.Blocks-1
			}
		}
		now.Event, now.Size = index, t.Events[index].Size
		found = append(found, now)
	}
	return found
}

// grant adds an allocation and its free for each refusal. They go on the stream of the step before, since a log may give
// a refusal no stream.
func (p *plan) grant(refusals []Refusal) {
	steps, sources, slot := p.steps, p.sources, uint32(p.slots)
	p.steps, p.sources = nil, nil
	stream := uint32(0)
	for _, r := range refusals {
		if r.Size == 0 {
			continue
		}
		before, _ := slices.BinarySearch(sources, r.Event)
		if before > 0 {
			stream = steps[before-1].stream
		}
		p.steps = append(append(p.steps, steps[:before]...), step{r.Size, slot, stream}, step{freeOnOwnStream, slot, stream})
		p.sources = append(append(p.sources, sources[:before]...), r.Event, r.Event)
		steps, sources = steps[before:], sources[before:]
		p.slots, p.streams = int(slot)+1, max(p.streams, 1)
		p.peakLive = max(p.peakLive, r.Live+min(r.Size, math.MaxInt-r.Live))
	}
	p.steps, p.sources = append(p.steps, steps...), append(p.sources, sources...)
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
