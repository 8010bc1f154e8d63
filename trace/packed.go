package trace

import (
	"time"

	"github.com/gpumem/gpumem/internal/format/inttable"
)

// packedEvents holds events in about a sixth of the room of a slice. The readers fill one, whatever the caller asked
// for, so that a log that is refused at its end has cost little.
type packedEvents struct {
	rows   inttable.Table
	stacks *packedStacks // nil unless the events are a snapshot's
}

// These mark the action of an event whose line need not be stored.
const (
	noLine        = 1 << 6 // as in a snapshot
	lineIsPointer = 1 << 7 // as in a minimalloc file
)

// add ignores e.Stack.
func (p *packedEvents) add(e Event, stack stackID) {
	action, line := uint64(e.Action), uint64(e.Line-p.rows.Len()) // the difference seldom changes
	switch {
	case e.Line == 0:
		action, line = action|noLine, 0
	case e.Pointer == uint64(e.Line):
		action, line = action|lineIsPointer, 0
	}
	p.rows.Append(uint64(e.Size), action, e.Pointer, e.Stream, e.Thread, uint64(e.Time), line, uint64(stack))
}

func (p *packedEvents) size(i int) int { return int(p.rows.At(i, 0)) }

func (p *packedEvents) stack(i int) stackID { return stackID(p.rows.At(i, 7)) }

// at leaves out the Stack.
func (p *packedEvents) at(i int) Event {
	r := &p.rows
	e := Event{
		Size: p.size(i), Action: Action(r.At(i, 1)), Pointer: r.At(i, 2), Stream: r.At(i, 3),
		Thread: r.At(i, 4), Time: time.Duration(r.At(i, 5)), Line: int(r.At(i, 6)) + i,
	}
	switch {
	case e.Action&noLine != 0:
		e.Action, e.Line = e.Action&^noLine, 0
	case e.Action&lineIsPointer != 0:
		e.Action, e.Line = e.Action&^lineIsPointer, int(e.Pointer)
	}
	return e
}

// drain passes on each event, and lets go of it.
func (p *packedEvents) drain(to func(Event, stackID)) {
	for i := range p.rows.Len() {
		to(p.at(i), p.stack(i))
		p.rows.Release(i)
	}
}

func (t *Trace) isPacked() bool { return t.packed != nil && t.Events == nil }

// Len is the number of events, whether they are in Events or were read with [WithPacking].
func (t *Trace) Len() int {
	switch {
	case t == nil:
		return 0
	case t.isPacked():
		return t.packed.rows.Len()
	}
	return len(t.Events)
}

// Event returns the event at index, whether it is in Events or was read with [WithPacking]. It returns the zero Event
// if there is none.
func (t *Trace) Event(index int) Event {
	switch {
	case index < 0 || index >= t.Len():
		return Event{}
	case t.isPacked():
		e := t.packed.at(index)
		e.Stack = t.packed.stacks.at(t.packed.stack(index))
		return e
	}
	return t.Events[index]
}

// row is Event for a caller that needs no Stack, which is slow to unpack.
func (t *Trace) row(index int) Event {
	if t.isPacked() {
		return t.packed.at(index)
	}
	return t.Events[index]
}

// size is Event(index).Size, but quicker.
func (t *Trace) size(index int) int {
	if t.isPacked() {
		return t.packed.size(index)
	}
	return t.Events[index].Size
}

// unpack moves the events into Events.
func (t *Trace) unpack() {
	if n := t.Len(); n > 0 {
		t.Events = make([]Event, 0, n)
		t.packed.drain(func(e Event, stack stackID) {
			e.Stack = t.packed.stacks.at(stack)
			t.Events = append(t.Events, e)
		})
	}
	t.packed, t.plan = nil, nil
}
