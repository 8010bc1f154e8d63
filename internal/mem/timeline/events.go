package timeline

import "slices"

// A user's events are not fences, but what they show need not be asked again.

// maxWaits bounds what a timeline remembers. Forgetting a wait costs only a fence later.
const maxWaits = 16

// wait says that the stream's work up to ticket has waited for a mark of another stream.
type wait struct {
	ticket  uint64
	awaited Mark
}

// BeforeEvent returns the mark of an event that the caller is about to record. Call it between Enter and Exit, and not
// during a capture.
func (t *Timeline) BeforeEvent() Mark { return Mark{t, t.issued.Add(1)} }

// NoteReached says that the event whose mark this is has been seen to be done.
func (m Mark) NoteReached() {
	if !m.Known() {
		m.Timeline.advance(m.Ticket)
	}
}

// NoteWait says that the stream has just been made to wait for the event whose mark is m.
func (t *Timeline) NoteWait(m Mark) {
	if m.Known() || m.Timeline == t {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.waits) == maxWaits {
		t.waits = slices.Delete(t.waits, 0, 1)
	}
	t.waits = append(t.waits, wait{t.Ticket(), m})
	t.waiting.Store(true)
}

// passOn tells the streams that t waited for, up to ticket, that they have got that far.
func (t *Timeline) passOn(ticket uint64) {
	var room [maxWaits]Mark
	reached := room[:0]
	t.mu.Lock()
	for len(reached) < len(t.waits) && t.waits[len(reached)].ticket <= ticket {
		reached = append(reached, t.waits[len(reached)].awaited)
	}
	t.waits = slices.Delete(t.waits, 0, len(reached))
	t.waiting.Store(len(t.waits) > 0)
	t.mu.Unlock()
	for _, m := range reached {
		m.NoteReached()
	}
}
