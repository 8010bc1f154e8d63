package trace

import (
	"errors"
	"fmt"
	"math"
)

// A plan is a checked trace with its pointers and streams resolved to dense indexes, so that a timed pass looks
// nothing up.
type plan struct {
	steps     []step
	sources   []int    // for each step, the index of its event
	leftovers []uint32 // slots that are still full after the last step
	slots     int      // the most blocks live at once
	streams   int

	peakLive       int
	unmatchedFrees int
	refused        []Refusal // only from planFor
}

// A step allocates a block into a slot, or frees the block in one.
type step struct {
	size   int // bytes to allocate, or one of the free constants
	slot   uint32
	stream uint32
}

const (
	freeOnOwnStream   = 0
	freeOnOtherStream = -1
)

// A planner holds what is needed only while a plan is made.
type planner struct {
	plan
	trace       *Trace
	pointers    map[uint64]pointerState
	emptyBlocks map[uint64]int // how many blocks of no bytes are live at each pointer
	streamIDs   map[uint64]uint32
	freeSlots   []uint32
	live        int
}

// pointerState is the last thing that happened at a pointer.
type pointerState struct {
	event int
	slot  uint32
	live  bool
}

func newPlan(t *Trace) (*plan, error) {
	if t == nil {
		return nil, errors.New("the trace is nil")
	}
	p := planner{trace: t, pointers: map[uint64]pointerState{}, emptyBlocks: map[uint64]int{}, streamIDs: map[uint64]uint32{}}
	p.steps, p.sources = make([]step, 0, len(t.Events)), make([]int, 0, len(t.Events))
	for i, e := range t.Events {
		if err := p.add(i, e); err != nil {
			if e.Line > 0 {
				return nil, &ParseError{Line: e.Line, Err: err}
			}
			return nil, fmt.Errorf("%s: %w", t.place(i), err)
		}
	}
	p.findLeftovers()
	return new(p.plan), nil
}

func (p *planner) add(index int, e Event) error {
	if e.Size < 0 {
		return fmt.Errorf("size %d is negative", e.Size)
	}
	switch e.Action {
	case Allocate:
		return p.allocate(index, e)
	case Free:
		return p.free(index, e)
	case AllocateFailure:
		return nil
	}
	return fmt.Errorf("%s is not an action", e.Action)
}

func (p *planner) allocate(index int, e Event) error {
	switch last := p.pointers[e.Pointer]; {
	case e.Size == 0:
		p.emptyBlocks[e.Pointer]++
		return nil
	case e.Pointer == 0:
		return fmt.Errorf("%d bytes are allocated at a nil pointer; the action for a refused request is %q", e.Size, AllocateFailure)
	case last.live:
		return fmt.Errorf("%#x is allocated again while the block from %s is live; is a row missing or out of order?",
			e.Pointer, p.trace.place(last.event))
	case e.Size > math.MaxInt-p.live:
		return fmt.Errorf("%d more bytes bring the live total past 8 EiB", e.Size)
	}
	p.live += e.Size
	p.peakLive = max(p.peakLive, p.live)
	slot := p.takeSlot()
	p.pointers[e.Pointer] = pointerState{event: index, slot: slot, live: true}
	p.emit(index, e.Size, slot)
	return nil
}

func (p *planner) free(index int, e Event) error {
	last, seen := p.pointers[e.Pointer]
	switch {
	case e.Pointer == 0:
		return nil
	case e.Size == 0 && p.emptyBlocks[e.Pointer] > 0:
		p.emptyBlocks[e.Pointer]--
		return nil
	case !seen:
		p.unmatchedFrees++
		p.pointers[e.Pointer] = pointerState{event: index}
		return nil
	case !last.live:
		return fmt.Errorf("%#x is freed again after its free at %s; is a row missing or out of order?", e.Pointer, p.trace.place(last.event))
	}
	block := p.trace.Events[last.event]
	if e.Size != block.Size && e.Size != 0 {
		return fmt.Errorf("%#x is freed with size %d, but %s allocated it with size %d", e.Pointer, e.Size, p.trace.place(last.event), block.Size)
	}
	p.live -= block.Size
	p.freeSlots = append(p.freeSlots, last.slot)
	p.pointers[e.Pointer] = pointerState{event: index}
	if e.Stream == block.Stream {
		p.emit(index, freeOnOwnStream, last.slot)
	} else {
		p.emit(index, freeOnOtherStream, last.slot)
	}
	return nil
}

// takeSlot prefers the slot that was emptied last, which is likely to be in the cache during a pass.
func (p *planner) takeSlot() uint32 {
	if last := len(p.freeSlots) - 1; last >= 0 {
		slot := p.freeSlots[last]
		p.freeSlots = p.freeSlots[:last]
		return slot
	}
	p.slots++
	return uint32(p.slots - 1)
}

func (p *planner) emit(index, size int, slot uint32) {
	name := p.trace.Events[index].Stream
	stream, ok := p.streamIDs[name]
	if !ok {
		stream = uint32(p.streams)
		p.streamIDs[name] = stream
		p.streams++
	}
	p.steps = append(p.steps, step{size: size, slot: slot, stream: stream})
	p.sources = append(p.sources, index)
}

func (p *planner) findLeftovers() {
	idle := make([]bool, p.slots)
	for _, slot := range p.freeSlots {
		idle[slot] = true
	}
	for slot := range idle {
		if !idle[slot] {
			p.leftovers = append(p.leftovers, uint32(slot))
		}
	}
}
