package core

import (
	"math"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// launchOrder keeps the graphs of a pool from running at the same time as each other, or as work that has been queued on
// their results. Its methods do nothing for nil.
type launchOrder struct {
	turn sync.Mutex // held through a launch; it comes before every ranked lock but those of a Close

	mu    sync.Mutex                    // nothing is taken under it
	uses  streamUses                    // since the last launch began
	races map[*Stream]streamrace.Moment // the same, for a race checker
}

// noteUse says that a call has queued work on the pool's memory.
func (o *launchOrder) noteUse(s *Stream, far reach) {
	if o == nil {
		return
	}
	ticket := s.timeline.Ticket()
	if far != reachCall {
		ticket = untilAsked
	}
	now := s.races.Now()
	o.mu.Lock()
	defer o.mu.Unlock()
	o.uses.note(s.timeline, ticket)
	o.noteMoment(s, now)
}

// noteMoment needs o.mu.
func (o *launchOrder) noteMoment(s *Stream, m streamrace.Moment) {
	if s.races == nil {
		return
	}
	if o.races == nil {
		o.races = map[*Stream]streamrace.Moment{}
	}
	o.races[s] = o.races[s].Later(m)
}

// followAll orders s after the work that has been noted.
func (o *launchOrder) followAll(s *Stream) error {
	if o == nil {
		return nil
	}
	o.mu.Lock()
	uses := slices.Clone(o.uses.marks)
	o.mu.Unlock()
	return s.Follow(uses...)
}

// untilAsked is a ticket that stands for whatever the stream's ticket is when it is read.
const untilAsked = math.MaxUint64

// OpenMark covers all the work that s has got by the time that the mark is given to Follow, which alone may read it.
func (s *Stream) OpenMark() timeline.Mark {
	return timeline.Mark{Timeline: s.timeline, Ticket: untilAsked}
}

// Follow orders the later work of s after the marks.
func (s *Stream) Follow(marks ...timeline.Mark) error {
	for _, m := range marks {
		if m.Ticket == untilAsked {
			m = m.Timeline.Now()
		}
		if err := m.Precede(s.timeline); err != nil {
			return err
		}
	}
	return nil
}

// inTurn calls launch once s follows all earlier work on the pool's memory.
func (o *launchOrder) inTurn(s *Stream, far reach, launch func() error) error {
	if o == nil {
		return launch()
	}
	o.turn.Lock()
	defer o.turn.Unlock()
	o.mu.Lock()
	earlier, moments := o.uses.marks, o.races
	o.uses, o.races = streamUses{}, nil
	o.mu.Unlock()
	err := s.Follow(earlier...)
	if err == nil {
		for _, m := range moments {
			s.races.Follow(m)
		}
		err = launch()
	}
	if err != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		for _, m := range earlier {
			o.uses.note(m.Timeline, m.Ticket)
		}
		for user, m := range moments {
			o.noteMoment(user, m)
		}
		return err
	}
	if o.noteUse(s, far); far == reachCall {
		s.timeline.Now().Fence() // The next launch need not wait for what else is queued here meanwhile.
	}
	return nil
}
