package core

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// reach says how far past a call the work on some memory may go. Memory has the union of the reaches of its uses.
type reach uint8

const (
	// reachCall is that of work which the call itself queues, such as a copy.
	reachCall reach = 0
	// reachKernels is that of a kernel's argument, whose address any later kernel of the stream may have been left.
	reachKernels reach = 1
	// reachRuns is that of bytes which the user has, and which any later function given to Run may hold.
	reachRuns reach = 2
	// reachFree is that of an address which the user has: any work up to the free may touch it.
	reachFree = reachKernels | reachRuns
)

// lastUse is the ticket that covers a stream's work on memory, given the ticket after the last call that named it.
func (r reach) lastUse(line *timeline.Timeline, call uint64) uint64 {
	switch r {
	case reachCall:
		return call
	case reachKernels:
		return max(call, line.KernelTicket())
	case reachRuns:
		return max(call, line.RunTicket())
	}
	return line.Claim()
}

// indexedUses is the length from which a list of uses is not searched.
const indexedUses = 8

// streamUses has one mark for each stream that has used something.
type streamUses struct {
	marks []timeline.Mark
	index map[*timeline.Timeline]int
}

// note raises a stream's mark to ticket.
func (u *streamUses) note(line *timeline.Timeline, ticket uint64) {
	if at := u.find(line); at >= 0 {
		u.marks[at].Ticket = max(u.marks[at].Ticket, ticket)
		return
	}
	if len(u.marks) == cap(u.marks) {
		u.dropEnded()
	}
	if u.index != nil {
		u.index[line] = len(u.marks)
	}
	u.marks = append(u.marks, timeline.Mark{Timeline: line, Ticket: ticket})
}

func (u *streamUses) find(line *timeline.Timeline) int {
	if u.index == nil {
		return slices.IndexFunc(u.marks, func(m timeline.Mark) bool { return m.Timeline == line })
	}
	if at, ok := u.index[line]; ok {
		return at
	}
	return -1
}

// dropEnded keeps a buffer that outlives many streams from collecting them all. It leaves as much room as it keeps, so
// that its cost is spread over the next notes.
func (u *streamUses) dropEnded() {
	u.marks = slices.DeleteFunc(u.marks, func(m timeline.Mark) bool { return m.Timeline.Ended() })
	u.marks, u.index = slices.Grow(u.marks, len(u.marks)), nil
	if len(u.marks) >= indexedUses {
		u.index = make(map[*timeline.Timeline]int, len(u.marks))
		for at, m := range u.marks {
			u.index[m.Timeline] = at
		}
	}
}

// emptied keeps a short list's room.
func (u *streamUses) emptied() streamUses {
	if cap(u.marks) > indexedUses {
		return streamUses{}
	}
	clear(u.marks)
	return streamUses{marks: u.marks[:0]}
}

// The methods below are for a base, whose shard the caller has locked.

// noteUse remembers that s touches the memory, and returns what s must wait for first.
func (e *entry) noteUse(s *Stream) timeline.Mark {
	if !e.plain && e.detail.fault != nil {
		s.timeline.Fail(e.detail.fault)
	}
	if s != e.stream {
		e.expand().uses.note(s.timeline, 0)
		return e.readyMark()
	}
	if e.flags |= usedOnStream; !e.shard.ordered {
		e.expand() // Its free must wait for the work.
	}
	return timeline.Mark{}
}

// noteQueued follows a noteUse, once the work is on the stream.
func (e *entry) noteQueued(s *Stream) {
	switch ticket := s.timeline.Ticket(); {
	case s != e.stream:
		e.expand().uses.note(s.timeline, ticket)
	case e.plain:
		e.block.Stamp = ticket
	default:
		e.detail.lastCall = ticket
	}
}

func (e *entry) used() bool { return e.flags&usedOnStream != 0 }

func (e *entry) reach() reach { return reach(e.flags & reachBits) }

func (e *entry) widenReach(r reach) { e.flags |= entryFlags(r) }

// ownTicket covers all the work of the entry's own stream on the memory, also the last owner's.
func (e *entry) ownTicket() uint64 {
	var call uint64
	if e.plain {
		call = e.block.Stamp
	} else {
		call = max(e.ready, e.detail.lastCall)
	}
	if !e.used() {
		return call
	}
	return e.reach().lastUse(e.stream.timeline, call)
}

// appendLastUses adds the earliest marks that cover all work on the memory. The entry has no refs.
func (e *entry) appendLastUses(marks []timeline.Mark) []timeline.Mark {
	if ticket := e.ownTicket(); ticket != 0 {
		marks = append(marks, timeline.Mark{Timeline: e.stream.timeline, Ticket: ticket})
	}
	if !e.plain {
		for _, m := range e.detail.uses.marks {
			marks = append(marks, timeline.Mark{Timeline: m.Timeline, Ticket: e.reach().lastUse(m.Timeline, m.Ticket)})
		}
	}
	return marks
}

// appendMarks adds the present moment of every stream that has used the memory.
func (e *entry) appendMarks(marks []timeline.Mark) []timeline.Mark {
	if e.used() {
		marks = append(marks, e.stream.timeline.Now())
	}
	if !e.plain {
		for _, m := range e.detail.uses.marks {
			marks = append(marks, m.Timeline.Now())
		}
	}
	return marks
}

// takeOver makes s the memory's own stream and its only user. s follows all earlier work on it.
func (e *entry) takeOver(s *Stream, ready uint64) {
	d := e.expand()
	d.uses, d.lastCall = d.uses.emptied(), ready
	e.stream, e.ready = s, ready
	e.flags |= usedOnStream
}
