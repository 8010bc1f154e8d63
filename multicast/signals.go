package multicast

import (
	"github.com/gpumem/gpumem"
)

// Barrier holds later work on s back until every rank's stream has reached its Barrier. That work sees what they
// wrote before it.
func (m *Memory) Barrier(s *gpumem.Stream) error {
	var w work
	err := w.begin(m, s)
	if err == nil {
		defer w.end()
		err = w.collective(call{op: opBarrier}, nil)
	}
	return fail("barrier", err)
}

// Signal queues a signal to a rank, behind the work on s.
func (m *Memory) Signal(s *gpumem.Stream, to int) error {
	return fail("signal", m.countOnce(s, to, func(r *region) []sequence { return r.sent }))
}

// Wait holds later work on s back until a rank's next signal to this one: the nth Wait passes at the nth Signal. That
// work sees what the other's stream wrote before the signal.
func (m *Memory) Wait(s *gpumem.Stream, from int) error {
	return fail("wait", m.countOnce(s, from, func(r *region) []sequence { return r.awaited }))
}

func (m *Memory) countOnce(s *gpumem.Stream, rank int, byRank func(*region) []sequence) error {
	var w work
	if err := w.begin(m, s); err != nil {
		return err
	}
	defer w.end()
	if err := w.checkRank(rank); err != nil {
		return err
	}
	seq := &byRank(w.region)[rank]
	return w.inTurn(step{seq, 1}, nil, func() error {
		if err := w.count(seq); err != nil || seq.from == nil {
			return err
		}
		return w.faultIfFailed()
	})
}
