package core

import (
	"errors"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
)

// This file tells a race checker what users ask for, and which orderings the API promises them. It is told nothing of
// fences and staging memory: those depend on timing, and must neither hide a race nor look like one.
// With no checker, each hook costs a comparison with nil.

// history is the race checker's log of accesses to a base's memory. The caller holds the lock.
func (e *entry) history() *streamrace.Memory {
	d := e.expand()
	if d.history == nil {
		d.history = new(streamrace.Memory)
		for _, b := range d.seen {
			if b.Stack != nil {
				d.history.Allocated = b.Stack
			}
		}
	}
	return d.history
}

// RaceAccess describes spans of b's memory. It is empty if b has been freed since it was acquired.
func (b Buffer) RaceAccess(write bool, spans ...streamrace.Span) streamrace.Access {
	base, err := b.lockOwner()
	if err != nil {
		return streamrace.Access{}
	}
	defer b.unlock()
	return streamrace.Access{Memory: base.history(), Spans: spans, Write: write}
}

// RaceSpan is b's bytes within its allocation.
func (b Buffer) RaceSpan() streamrace.Span {
	return streamrace.Span{Start: b.Offset(), End: b.Offset() + b.size}
}

// NoteAccess tells the checker of an operation. The caller has a ref for s, which keeps a capture from beginning or
// ending meanwhile.
func (s *Stream) NoteAccess(operation string, accesses ...streamrace.Access) {
	if on := s.branch.Load(); on != nil && !on.graph.foreign {
		on.graph.races.Touch(on.index, operation, accesses...)
		return
	}
	s.races.Touch(operation, accesses...)
}

// NoteWhole notes an operation on all of b.
func (s *Stream) NoteWhole(operation string, b Buffer, access Access) {
	s.NoteAccess(operation, b.RaceAccess(access == Write, b.RaceSpan()))
}

// noteRun counts every buffer that may be written as written.
func (s *Stream) noteRun(buffers []Buffer) {
	accesses := make([]streamrace.Access, len(buffers))
	for i, b := range buffers {
		accesses[i] = b.RaceAccess(!b.ReadOnly(), b.RaceSpan())
	}
	s.NoteAccess("Run", accesses...)
}

// NoteWaited passes on the result of a wait for m. A stream's fault is reported only by a wait that has ended.
func (s *Stream) NoteWaited(m streamrace.Moment, err error) error {
	if s.races != nil && (err == nil || errors.Is(err, s.timeline.Fault())) {
		m.Reached()
	}
	return err
}

// noteMove tells the checker that s has waited for a base's earlier users, and that later ones wait for s. The caller
// holds the lock.
func (e *entry) noteMove(s *Stream) {
	if s.races != nil {
		s.races.Move(e.history())
	}
}

// noteLaunch takes the bases that the graph keeps, with a ref on each.
func (g *Graph) noteLaunch(s *Stream, acquired []*entry) {
	if s.races == nil {
		return
	}
	for _, base := range acquired {
		base.shard.Mu.Lock()
		s.races.Use(base.history())
		base.shard.Mu.Unlock()
	}
	if !g.foreign {
		s.races.Launch(&g.races)
	}
}

// NoteFollows tells the checker that s has been made to wait for the work queued on first, by some means of which it
// knows nothing.
func (s *Stream) NoteFollows(first *Stream) { s.races.Follow(first.races.Now()) }

// noteAwaited says that the CPU has waited for the streams that use b.
func (b Buffer) noteAwaited() {
	if b.Allocator().dev.checker == nil {
		return
	}
	if m := b.RaceAccess(false).Memory; m != nil {
		m.Awaited()
	}
}

// noteDrained is noteAwaited for all of a's buffers.
func (a *Allocator) noteDrained() {
	if a.dev.checker == nil {
		return
	}
	for _, sh := range a.allShards() {
		sh.Mu.Lock()
		for _, e := range sh.entries {
			if e.base() == e && e.kept() {
				e.history().Awaited()
			}
		}
		sh.Mu.Unlock()
	}
}

// ChecksRaces reports whether the Note methods have anyone to tell.
func (s *Stream) ChecksRaces() bool { return s.races != nil }

// RaceMoment is the work queued so far, as the race checker counts it.
func (s *Stream) RaceMoment() streamrace.Moment { return s.races.Now() }

func (d *Device) startChecker(report func(streamrace.Race)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.checker != nil || len(d.streams) > 0 {
		return errors.New("races can be checked only once, and only from before the device's first stream")
	}
	d.checker = streamrace.New(report)
	return nil
}
