package transfer

import (
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const (
	// spinFor is how long a goroutine stays awake for something that is due within a few pieces' time.
	spinFor        = 500 * time.Microsecond
	lookAgainAfter = 100 * time.Millisecond
)

// reach is how far a search for a slot may go.
type reach int

const (
	allocated   reach = iota // slots that have memory
	unallocated              // also those that need some
	reserved                 // also the reserve, if the stream holds nothing
)

// shortage describes a stream that found no slot.
type shortage struct {
	held     int
	oldest   timeline.Mark // of its slots that are not lent; zero if all are
	returned <-chan struct{}
}

func (r *ring) claim(ctx context.Context, line *timeline.Timeline, size int) (*slot, error) {
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		s, short := r.search(line, size, allocated)
		if s == nil && short.held < r.cfg.StreamSlots {
			// Finished work that nobody has asked about must not make the ring grow, or this stream wait.
			for _, m := range r.oldestOfEach(make([]timeline.Mark, 0, 8)) {
				m.Poll()
			}
			s, short = r.search(line, size, unallocated)
		}
		if s == nil && short.held == 0 {
			caughtUp, err := r.catchUpOrFree(ctx, line)
			if err != nil {
				return nil, err
			}
			if !caughtUp {
				continue
			}
			s, short = r.search(line, size, reserved)
		}
		if s != nil {
			return s, nil
		}
		if err := r.outwait(ctx, short); err != nil {
			return nil, err
		}
	}
}

// search prefers the stream's own slots, and then low ones, which keeps few slots in use and those in the cache.
func (r *ring) search(line *timeline.Timeline, size int, reach reach) (*slot, shortage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var short shortage
	var spare *slot
	for i := range r.slots {
		s, ordinary := &r.slots[i], !r.slots[i].reserve
		switch own := s.owner == line; {
		case s.free():
			if own && ordinary && s.addr != 0 {
				return s.restart(line), short
			}
			s.owner, s.ticket = nil, 0
			if spare == nil && (ordinary || reach == reserved) && (s.addr != 0 || reach != allocated) {
				spare = s
			}
		case own && !s.lent && ordinary && s.used+size <= r.cfg.SlotSize && s.copies < slotCopies:
			s.lent = true
			return s, short
		case own:
			short.held++
			if !s.lent && (short.oldest.Ticket == 0 || s.ticket < short.oldest.Ticket) {
				short.oldest = s.mark()
			}
		}
	}
	if spare != nil && short.held < r.cfg.StreamSlots && (reach != reserved || short.held == 0) {
		return spare.restart(line), short
	}
	if short.oldest.Ticket == 0 {
		if r.returned == nil {
			r.returned = make(chan struct{})
		}
		short.returned = r.returned
	}
	return nil, short
}

func (s *slot) restart(owner *timeline.Timeline) *slot {
	s.owner, s.lent, s.ticket, s.used, s.copies = owner, true, 0, 0, 0
	return s
}

// oldestOfEach fills marks with the first that each stream's slots are waiting for.
func (r *ring) oldestOfEach(marks []timeline.Mark) []timeline.Mark {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.slots {
		s := &r.slots[i]
		if s.lent || s.free() {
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

// catchUpOrFree waits until line has finished the work queued so far, which it reports, or a slot may have come free.
func (r *ring) catchUpOrFree(ctx context.Context, line *timeline.Timeline) (caughtUp bool, err error) {
	if err := refuseCapture(line); err != nil {
		return false, err
	}
	now := line.Now()
	if !spin(now.Poll) {
		err = r.awaitAny(ctx, nil, now)
	}
	return now.Known(), err
}

// awaitAny waits for the first of wake, the marks and any slot's work. A slot may come free just before they are
// listed, so the wait is bounded.
func (r *ring) awaitAny(ctx context.Context, wake <-chan struct{}, marks ...timeline.Mark) error {
	bounded, cancel := context.WithTimeout(ctx, lookAgainAfter)
	defer cancel()
	if err := timeline.AwaitAny(bounded, append(r.oldestOfEach(nil), marks...), wake); bounded.Err() == nil {
		return err
	}
	return ctx.Err()
}

// outwait returns when another search is worth making.
func (r *ring) outwait(ctx context.Context, short shortage) error {
	switch {
	case short.oldest.Ticket != 0:
		return r.await(ctx, short.oldest)
	case short.held > 0:
		return timeline.AwaitAny(ctx, nil, short.returned)
	}
	return r.awaitAny(ctx, short.returned)
}

// await is Mark.Await for a crowd of workers. One at a time asks the driver, whose locks the others need for queueing.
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

// spin reports whether done became true within spinFor. Waking a parked goroutine can take longer than a piece does.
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
