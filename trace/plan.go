package trace

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/internal/format/inttable"
)

// A plan is a checked trace with its pointers and streams resolved to dense indexes, so that a timed pass looks
// nothing up.
type plan struct {
	steps     inttable.Table // see addStep
	leftovers []uint32       // slots that are still full after the last step
	slots     int            // the most blocks live at once
	streams   int

	peakLive       int
	unmatchedFrees int
	failures       int
}

// A step allocates a block into a slot, or frees the block in one.
type step struct {
	size   int // bytes to allocate, or one of the free constants
	slot   uint32
	stream uint32
	event  int // its index in the trace
}

const (
	freeOnOwnStream   = 0
	freeOnOtherStream = -1
	sizeOfEvent       = 1 // in a packed step, which need not repeat it
)

// addStep takes sizeOfEvent for the size of an allocation.
func (p *plan) addStep(s step) {
	p.steps.Append(uint64(s.size-freeOnOtherStream), uint64(s.slot), uint64(s.stream), uint64(s.event-p.steps.Len()))
}

// step returns what addStep was given.
func (p *plan) step(i int) step {
	r := &p.steps
	return step{size: int(r.At(i, 0)) + freeOnOtherStream, slot: uint32(r.At(i, 1)), stream: uint32(r.At(i, 2)), event: i + int(r.At(i, 3))}
}

// unpack appends the steps from first up to end, with their sizes.
func (p *plan) unpack(steps []step, t *Trace, first, end int) []step {
	for i := first; i < end; i++ {
		s := p.step(i)
		if s.size == sizeOfEvent {
			s.size = t.size(s.event)
		}
		steps = append(steps, s)
	}
	return steps
}

// A planner holds what is needed only while a plan is made. It forgets a block's pointer at its free.
type planner struct {
	plan
	trace    *Trace
	pointers map[uint64]uint32 // the slot of each live block
	blocks   []plannedBlock    // by slot

	// Any of these may have an entry for every row, so they are not maps.
	streamIDs     inttable.Numbering
	unmatched     inttable.Numbering // the pointers that were freed while not live
	unmatchedAt   inttable.Table     // the event that did so
	emptyPointers inttable.Numbering // those that have had a block of no bytes
	emptyBlocks   []uint32           // how many are live at each

	freeSlots []uint32
	live      int
}

type plannedBlock struct {
	event, size int
	stream      uint64
}

func newPlan(t *Trace) (*plan, error) {
	switch {
	case t == nil:
		return nil, errors.New("the trace is nil")
	case t.isPacked():
		return new(*t.plan), nil // the trace may be replayed again, or by another goroutine
	}
	return makePlan(t)
}

func makePlan(t *Trace) (*plan, error) {
	p := planner{trace: t, pointers: map[uint64]uint32{}}
	var err error
	index := 0
	for ; index < t.Len(); index++ {
		if err = p.add(index, t.row(index)); err != nil {
			break
		}
	}
	if second, found := p.findSecondFree(); found {
		index, err = second, p.errFreedAgain(second)
	}
	if err != nil {
		if line := t.row(index).Line; line > 0 {
			return nil, &ParseError{Line: line, Err: err}
		}
		return nil, fmt.Errorf("%s: %w", t.place(index), err)
	}
	p.unmatchedFrees, p.streams = p.unmatched.Len(), p.streamIDs.Len()
	p.findLeftovers()
	return new(p.plan), nil
}

// findSecondFree finds the first unmatched free whose pointer the trace did allocate earlier.
func (p *planner) findSecondFree() (index int, found bool) {
	if count := p.unmatchedAt.Len(); count > 0 {
		index = int(p.unmatchedAt.At(count-1, 0))
	}
	for i := 0; i < index; i++ {
		e := p.trace.row(i)
		if e.Action != Allocate || e.Size == 0 {
			continue
		}
		if number, ok := p.unmatched.Find(e.Pointer); ok && int(p.unmatchedAt.At(number, 0)) > i {
			index, found = min(index, int(p.unmatchedAt.At(number, 0))), true
		}
	}
	return index, found
}

func (p *planner) errFreedAgain(index int) error {
	pointer, first := p.trace.row(index).Pointer, index-1
	for ; first > 0; first-- {
		if e := p.trace.row(first); e.Action == Free && e.Pointer == pointer {
			break
		}
	}
	return fmt.Errorf("%#x is freed again after its free at %s; is a row missing or out of order?", pointer, p.trace.place(first))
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
		p.failures++
		return nil
	}
	return fmt.Errorf("%s is not an action", e.Action)
}

func (p *planner) allocate(index int, e Event) error {
	switch last, live := p.pointers[e.Pointer]; {
	case e.Size == 0:
		p.addEmptyBlock(e.Pointer)
		return nil
	case e.Pointer == 0:
		return fmt.Errorf("%d bytes are allocated at a nil pointer; the action for a refused request is %q", e.Size, AllocateFailure)
	case live:
		return fmt.Errorf("%#x is allocated again while the block from %s is live; is a row missing or out of order?",
			e.Pointer, p.trace.place(p.blocks[last].event))
	case e.Size > math.MaxInt-p.live:
		return fmt.Errorf("%d more bytes bring the live total past 8 EiB", e.Size)
	}
	p.live += e.Size
	p.peakLive = max(p.peakLive, p.live)
	slot := p.takeSlot()
	p.pointers[e.Pointer] = slot
	p.blocks[slot] = plannedBlock{event: index, size: e.Size, stream: e.Stream}
	p.emit(index, sizeOfEvent, slot, e.Stream)
	return nil
}

func (p *planner) free(index int, e Event) error {
	slot, live := p.pointers[e.Pointer]
	switch {
	case e.Pointer == 0:
		return nil
	case e.Size == 0 && p.takeEmptyBlock(e.Pointer):
		return nil
	case !live:
		if _, isNew := p.unmatched.Add(e.Pointer); !isNew {
			return p.errFreedAgain(index)
		}
		p.unmatchedAt.Append(uint64(index))
		return nil
	}
	block := p.blocks[slot]
	if e.Size != block.size && e.Size != 0 {
		return fmt.Errorf("%#x is freed with size %d, but %s allocated it with size %d", e.Pointer, e.Size, p.trace.place(block.event), block.size)
	}
	p.live -= block.size
	p.freeSlots = append(p.freeSlots, slot)
	delete(p.pointers, e.Pointer)
	if e.Stream == block.stream {
		p.emit(index, freeOnOwnStream, slot, e.Stream)
	} else {
		p.emit(index, freeOnOtherStream, slot, e.Stream)
	}
	return nil
}

func (p *planner) addEmptyBlock(pointer uint64) {
	number, isNew := p.emptyPointers.Add(pointer)
	if isNew {
		p.emptyBlocks = append(p.emptyBlocks, 0)
	}
	p.emptyBlocks[number]++
}

func (p *planner) takeEmptyBlock(pointer uint64) bool {
	number, ok := p.emptyPointers.Find(pointer)
	if !ok || p.emptyBlocks[number] == 0 {
		return false
	}
	p.emptyBlocks[number]--
	return true
}

// takeSlot prefers the slot that was emptied last, which is likely to be in the cache during a pass.
func (p *planner) takeSlot() uint32 {
	if last := len(p.freeSlots) - 1; last >= 0 {
		slot := p.freeSlots[last]
		p.freeSlots = p.freeSlots[:last]
		return slot
	}
	p.slots++
	p.blocks = append(p.blocks, plannedBlock{})
	return uint32(p.slots - 1)
}

func (p *planner) emit(index, size int, slot uint32, name uint64) {
	stream, _ := p.streamIDs.Add(name)
	p.addStep(step{size, slot, uint32(stream), index})
}

func (p *planner) findLeftovers() {
	idle := make([]bool, p.slots)
	p.leftovers = make([]uint32, 0, len(p.pointers))
	for _, slot := range p.freeSlots {
		idle[slot] = true
	}
	for slot := range idle {
		if !idle[slot] {
			p.leftovers = append(p.leftovers, uint32(slot))
		}
	}
}
