package transfer

import (
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const (
	// spinFor is how long a goroutine polls before it parks: about the time that a few pieces take to copy.
	spinFor       = 500 * time.Microsecond
	retryInterval = 100 * time.Millisecond
)

// scope is which slots findSlot may choose from.
type scope int

const (
	allocatedSlots scope = iota // those whose memory is pinned already
	ordinarySlots               // also those that have no memory yet
	allSlots                    // also the reserve, if the stream holds no slot
)

// shortage says what a stream that found no slot can wait for.
type shortage struct {
	held     int             // slots that belong to the stream, and are not lent
	lent     int             // those that are, and so may never come free
	oldest   timeline.Mark   // the first at which one of those comes free; zero if all are acquired
	released <-chan struct{} // closed when any buffer is released; set only if oldest is zero
}

// acquireSlot waits for a slot with room for size bytes. It pins more memory, or uses the reserve, only if it must.
func (r *ring) acquireSlot(ctx context.Context, line *timeline.Timeline, size int) (*slot, error) {
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		s, short := r.findSlot(line, size, allocatedSlots)
		if s == nil && short.held+short.lent < r.cfg.StreamSlots {
			// Slots may be free without anyone having polled their copies. Poll before pinning more memory or waiting.
			pollAll(r.oldestMarks(make([]timeline.Mark, 0, 8)))
			s, short = r.findSlot(line, size, ordinarySlots)
		}
		if s == nil && short.held == 0 {
			caughtUp, err := r.awaitStreamOrSlot(ctx, line)
			if err != nil {
				return nil, err
			}
			if !caughtUp {
				continue
			}
			s, short = r.findSlot(line, size, allSlots)
		}
		if s != nil {
			return s, nil
		}
		if err := r.awaitSlot(ctx, short); err != nil {
			return nil, err
		}
	}
}

// findSlot acquires a slot without waiting, or returns nil. It prefers the stream's own slots, and then those of low
// index, so that few slots are in use and they stay in the CPU's cache.
func (r *ring) findSlot(line *timeline.Timeline, size int, scope scope) (*slot, shortage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var short shortage
	var candidate *slot
	for i := range r.slots {
		s, ordinary := &r.slots[i], !r.slots[i].reserve
		switch own := s.owner == line; {
		case s.free():
			if own && ordinary && s.addr != 0 {
				return s.assignTo(line), short
			}
			s.owner, s.ticket = nil, 0
			if candidate == nil && (ordinary || scope == allSlots) && (s.addr != 0 || scope != allocatedSlots) {
				candidate = s
			}
		case own && !s.acquired && ordinary && s.used+size <= r.cfg.SlotSize && s.copies < slotCopies:
			s.acquired = true
			return s, short
		case own && s.lent:
			short.lent++
		case own:
			short.held++
			if !s.acquired && (short.oldest.Ticket == 0 || s.ticket < short.oldest.Ticket) {
				short.oldest = s.mark()
			}
		}
	}
	if candidate != nil && short.held+short.lent < r.cfg.StreamSlots && (scope != allSlots || short.held == 0) {
		return candidate.assignTo(line), short
	}
	if short.oldest.Ticket == 0 {
		if r.released == nil {
			r.released = make(chan struct{})
		}
		short.released = r.released
	}
	return nil, short
}

func (s *slot) assignTo(owner *timeline.Timeline) *slot {
	s.owner, s.acquired, s.ticket, s.used, s.copies = owner, true, 0, 0, 0
	return s
}

// oldestMarks appends, for each stream with copies in flight, the first mark at which one of its slots comes free.
func (r *ring) oldestMarks(marks []timeline.Mark) []timeline.Mark {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.slots {
		s := &r.slots[i]
		if s.acquired || s.free() {
			continue
		}
		if at := slices.IndexFunc(marks, func(m timeline.Mark) bool { return m.Timeline == s.owner }); at >= 0 {
			marks[at].Ticket = min(marks[at].Ticket, s.ticket)
		} else {
			marks = append(marks, s.mark())
		}
	}
	return marks
}

// awaitStreamOrSlot waits until line has finished the work queued so far, or a slot may have come free. It reports
// whether line has finished.
func (r *ring) awaitStreamOrSlot(ctx context.Context, line *timeline.Timeline) (caughtUp bool, err error) {
	if err := refuseCapture(line); err != nil {
		return false, err
	}
	now := line.Now()
	if !spin(now.Poll) {
		err = r.awaitAny(ctx, nil, now)
	}
	return now.Known(), err
}

// awaitAny waits until wake closes, one of the marks is reached, or any slot's copies finish. It would miss a slot that
// came free just before the call, so it also returns after retryInterval.
func (r *ring) awaitAny(ctx context.Context, wake <-chan struct{}, marks ...timeline.Mark) error {
	bounded, cancel := context.WithTimeout(ctx, retryInterval)
	defer cancel()
	if err := timeline.AwaitAny(bounded, append(r.oldestMarks(nil), marks...), wake); bounded.Err() == nil {
		return err
	}
	return ctx.Err()
}

// awaitSlot waits until a slot may have come free for the stream that short describes.
func (r *ring) awaitSlot(ctx context.Context, short shortage) error {
	switch {
	case short.oldest.Ticket != 0:
		return r.await(ctx, short.oldest)
	case short.held > 0:
		return timeline.AwaitAny(ctx, nil, short.released)
	}
	return r.awaitAny(ctx, short.released)
}

// await is Mark.Await for many workers at once. Only one at a time polls the driver, because polling takes locks that
// the others need to queue their copies.
func (r *ring) await(ctx context.Context, m timeline.Mark) error {
	spin(func() bool {
		if !m.Known() && r.polling.CompareAndSwap(false, true) {
			m.Poll()
			r.polling.Store(false)
		}
		return m.Known()
	})
	return m.Await(ctx)
}

// spin reports whether done became true within spinFor. Waking a parked goroutine can take longer than copying a piece.
func spin(done func() bool) bool {
	const yieldEvery = 5 * time.Microsecond
	start := time.Now()
	for yielded := time.Duration(0); !done(); {
		switch elapsed := time.Since(start); {
		case elapsed > spinFor:
			return false
		case elapsed-yielded > yieldEvery:
			runtime.Gosched()
			yielded = elapsed
		}
	}
	return true
}
