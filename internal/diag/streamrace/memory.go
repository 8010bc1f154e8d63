package streamrace

import (
	"slices"
	"sort"
	"sync"
)

// Memory is the history of one allocation. Its addresses play no part, so their next owner starts afresh.
type Memory struct {
	// Allocated is the call stack that made it, if that is known.
	Allocated []uintptr

	mu    sync.Mutex
	logs  []log
	users map[*Stream]struct{}
	moved Moment
}

// log is one stream's accesses that the CPU has not seen finish, oldest first.
type log struct {
	stream  *Stream
	entries []entry
}

type entry struct {
	number uint64
	spans  []Span
	Side
}

// Access is the bytes of one allocation that an operation reads or writes.
type Access struct {
	Memory *Memory
	Spans  []Span // in any order; Touch keeps the slice
	Write  bool
}

// Race is two accesses with nothing to order them, in the order in which they were queued.
type Race struct {
	Earlier, Later Side
	Shared         Span // the first run of bytes that both touch
	Allocated      []uintptr
}

// Side is one half of a race.
type Side struct {
	Operation  string
	Write      bool
	Stack      []uintptr
	Launched   []uintptr // if the operation is part of a graph
	StreamMade []uintptr
}

// Use notes that the stream may touch m, which it does only after m's last move.
func (s *Stream) Use(m *Memory) {
	if s == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, known := m.users[s]; known {
		return
	}
	if m.users == nil {
		m.users = map[*Stream]struct{}{}
	}
	m.users[s] = struct{}{}
	s.Follow(m.moved)
}

// Move notes that m's contents go to new memory in the order of the stream, after the work of all its users.
func (s *Stream) Move(m *Memory) {
	if s == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for user := range m.users {
		s.Follow(user.Now())
	}
	m.logs, m.users, m.moved = nil, map[*Stream]struct{}{s: {}}, s.Now()
}

// Awaited says that the CPU has waited for every stream that uses m.
func (m *Memory) Awaited() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for user := range m.users {
		user.Now().Reached()
	}
}

// Touch notes one operation, and reports its races with earlier ones.
func (s *Stream) Touch(operation string, accesses ...Access) {
	if s == nil {
		return
	}
	now := s.advance(1)
	for _, st := range newSteps(operation, accesses) {
		now.check(st)
	}
}

// step is an access that has no place in a stream yet.
type step struct {
	memory *Memory
	entry
}

func newSteps(operation string, accesses []Access) (steps []step) {
	stack := callers()
	for _, a := range accesses {
		if spans := tidy(a.Spans); len(spans) > 0 {
			steps = append(steps, step{a.Memory, entry{spans: spans, Side: Side{Operation: operation, Write: a.Write, Stack: stack}}})
		}
	}
	return steps
}

// check makes st part of the moment's last operation.
func (m Moment) check(st step) {
	st.number, st.StreamMade = m.number, m.stream.made
	for _, race := range st.memory.add(m, st.entry) {
		m.stream.report(race)
	}
}

// add returns at most one race for each other stream: the one with its latest access.
func (m *Memory) add(now Moment, e entry) (races []Race) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.forgetFinished()
	for _, l := range m.logs {
		if l.stream == now.stream {
			continue
		}
		if race, found := conflict(l.after(now.others[l.stream]), e); found {
			race.Allocated = m.Allocated
			races = append(races, race)
		}
	}
	m.logOf(now.stream).append(e)
	return races
}

func conflict(unordered []entry, e entry) (Race, bool) {
	for i := len(unordered) - 1; i >= 0; i-- {
		if earlier := &unordered[i]; earlier.Write || e.Write {
			if shared, found := firstShared(earlier.spans, e.spans); found {
				return Race{Earlier: earlier.Side, Later: e.Side, Shared: shared}, true
			}
		}
	}
	return Race{}, false
}

func (m *Memory) forgetFinished() {
	for i, l := range m.logs {
		m.logs[i].entries = l.after(l.stream.finished.Load())
	}
	m.logs = slices.DeleteFunc(m.logs, func(l log) bool { return len(l.entries) == 0 })
}

func (m *Memory) logOf(s *Stream) *log {
	at := slices.IndexFunc(m.logs, func(l log) bool { return l.stream == s })
	if at < 0 {
		at, m.logs = len(m.logs), append(m.logs, log{stream: s})
	}
	return &m.logs[at]
}

func (l *log) after(number uint64) []entry {
	return l.entries[sort.Search(len(l.entries), func(i int) bool { return l.entries[i].number > number }):]
}

// append drops a recent entry that e repeats, so that a loop which never waits keeps a short log. Whatever would
// race with the dropped one races with e.
func (l *log) append(e entry) {
	const recent = 8
	for i := max(len(l.entries)-recent, 0); i < len(l.entries); i++ {
		if old := &l.entries[i]; old.number <= e.number && old.Write == e.Write && slices.Equal(old.spans, e.spans) {
			l.entries = slices.Delete(l.entries, i, i+1)
			break
		}
	}
	// Goroutines that share a stream may arrive out of order.
	l.entries = slices.Insert(l.entries, len(l.entries)-len(l.after(e.number)), e)
}
