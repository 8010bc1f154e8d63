// Package streamrace finds work on two streams that touches the same bytes with nothing to order it.
//
// It is told of each operation as that is queued, and never sees one run, so its verdict does not depend on timing.
// Each stream numbers its operations and keeps a vector clock: the last operation of every stream that its next one
// must follow. The CPU needs no clock. Whatever it has seen finish precedes all later work, so one number for each
// stream says it all.
//
// A nil *Stream is one that nobody checks, and its methods do nothing.
package streamrace

import (
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// Checker makes the streams of one device. Moments may pass between those of different checkers.
type Checker struct {
	report func(Race)

	mu       sync.Mutex
	byHandle map[uintptr]*Stream
}

// New makes a checker that calls report, on the goroutine that queues the later half of each race.
func New(report func(Race)) *Checker {
	return &Checker{report: report, byHandle: map[uintptr]*Stream{}}
}

// Stream follows a queue. An adopted handle is the queue that it already names; any other is new, even if its value
// has been seen before. A nil checker gives nil.
func (c *Checker) Stream(handle uintptr, adopted bool) *Stream {
	if c == nil {
		return nil
	}
	handle = max(handle, 1) // 0 and 1 both name the default stream
	c.mu.Lock()
	defer c.mu.Unlock()
	if !adopted || c.byHandle[handle] == nil {
		c.byHandle[handle] = &Stream{report: c.report, made: callers(), clock: clock{}}
	}
	return c.byHandle[handle]
}

func callers() []uintptr {
	var frames [80]uintptr
	return slices.Clone(frames[:runtime.Callers(2, frames[:])])
}

// clock holds the number of an operation for each stream.
type clock map[*Stream]uint64

// Stream is the order of one queue's work.
type Stream struct {
	report   func(Race)
	made     []uintptr
	finished atomic.Uint64 // the last operation that the CPU has seen finish

	mu     sync.Mutex
	queued uint64
	clock  clock // replaced rather than changed, since moments share it
}

// Moment is the work that was queued on a stream by some time, and all that it follows. The zero Moment is no work.
type Moment struct {
	stream *Stream
	number uint64
	others clock
}

// Now is the work queued so far.
func (s *Stream) Now() Moment {
	if s == nil {
		return Moment{}
	}
	return s.advance(0)
}

func (s *Stream) advance(operations uint64) Moment {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queued += operations
	return Moment{stream: s, number: s.queued, others: s.clock}
}

// Follow orders the stream's later work after m.
func (s *Stream) Follow(m Moment) {
	if s == nil || m.stream == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	joined := maps.Clone(s.clock)
	joined[m.stream] = max(joined[m.stream], m.number)
	for other, number := range m.others {
		joined[other] = max(joined[other], number)
	}
	maps.DeleteFunc(joined, func(other *Stream, number uint64) bool { return number <= other.finished.Load() })
	s.clock = joined
}

// Later is the later of two moments of one stream. m may be the zero Moment.
func (m Moment) Later(other Moment) Moment {
	if m.number > other.number {
		return m
	}
	return other
}

// Reached says that the CPU has seen m finish.
func (m Moment) Reached() {
	if m.stream != nil {
		m.finish()
	}
}

func (m Moment) finish() {
	m.stream.finishUpTo(m.number)
	for other, number := range m.others {
		other.finishUpTo(number)
	}
}

func (s *Stream) finishUpTo(number uint64) {
	for {
		finished := s.finished.Load()
		if finished >= number || s.finished.CompareAndSwap(finished, number) {
			return
		}
	}
}
