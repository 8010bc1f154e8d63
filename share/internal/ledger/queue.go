package ledger

import (
	"fmt"
	"slices"
	"time"
)

// want is a request in the queue.
type want struct {
	from    *Member
	id      uint64
	total   int
	gradual bool // it can use its grant piece by piece

	least   int       // of its totals so far
	since   time.Time // when it came, or last needed less than ever
	step    step
	resumes time.Time // when its next round may begin
	rounds  int
	stalled bool // it has been told so

	arrived  time.Time
	hopeless bool // as of the last Settle
}

func (w *want) need() int { return w.total - w.from.Held }

const classCount = 3

// classOf orders the queue.
func classOf(m *Member, total int) int {
	switch {
	case total <= m.Guarantee:
		return 0
	case m.State == InTurn:
		return 1
	}
	return 2
}

func (w *want) class() int { return classOf(w.from, w.total) }

// Take grants m enough to hold total bytes and, as far as that is free, up to extra more. It grants nothing if that is not
// free, or is being kept for a want.
func (l *Ledger) Take(m *Member, total, extra int) {
	need, free := max(total-m.Held, 0), 0
	if l.mayTake(m) {
		free = max(min(l.Free(), l.Ceiling(m)-m.Held), 0)
	}
	if need > free {
		m.refused, m.prospect = true, 0
		if l.mayTake(m) {
			m.prospect = l.Free()
		}
		l.tell(Notice{To: m, Kind: Taken, Refused: true, Prospect: free})
		return
	}
	bytes := min(need+extra, free)
	l.raise(m, bytes)
	l.tell(Notice{To: m, Kind: Taken, Bytes: bytes})
}

func (l *Ledger) mayTake(m *Member) bool { return l.open && l.keptFor(m) == nil }

// keptFor is the want for which free memory is kept from m, or nil. It may be m's own.
func (l *Ledger) keptFor(m *Member) *want {
	passes := func(w *want) bool { return w == nil || classOf(m, m.Guarantee+1) < w.class() }
	switch {
	case !passes(l.first) && !m.inTheWay():
		return l.first
	case !passes(l.head):
		return l.head
	}
	return nil
}

// Ahead gives the other member that m has to wait behind and what that one lacks, or nil.
func (l *Ledger) Ahead(m *Member) (other *Member, lack int) {
	if w := l.keptFor(m); w != nil && w.from != m {
		return w.from, w.need()
	}
	return nil, 0
}

// Want puts a request in the queue, or changes its total and leaves it in its place. A total of 0 withdraws it.
func (l *Ledger) Want(m *Member, id uint64, total int, gradual bool, now time.Time) error {
	if total == 0 {
		l.dequeue(func(w *want) bool { return w.from == m && w.id == id })
		return nil
	}
	for _, w := range m.wants {
		if w.id == id {
			if w.total = total; total < w.least {
				w.least, w.since = total, now
			}
			return nil
		}
	}
	if len(m.wants) >= MaxWants {
		return fmt.Errorf("it has more than %d wants", MaxWants)
	}
	w := &want{from: m, id: id, total: total, gradual: gradual, least: total, since: now, arrived: now}
	l.queue, m.wants = append(l.queue, w), append(m.wants, w)
	return nil
}

// dequeue also calls off the sleeps that were ordered for the wants that go.
func (l *Ledger) dequeue(gone func(*want) bool) {
	for _, m := range l.members {
		if m.sleepFor != nil && gone(m.sleepFor) {
			m.sleepFor = nil
			l.tell(Notice{To: m, Kind: Stay})
		}
		m.wants = slices.DeleteFunc(m.wants, gone)
	}
	l.queue = slices.DeleteFunc(l.queue, gone)
}

// ordered leaves out the wants of silent members, to whom a grant would be lost until they go on.
func (l *Ledger) ordered(yield func(*want) bool) {
	for class := range classCount {
		for _, w := range l.queue {
			if w.class() == class && !w.from.Silent && !yield(w) {
				return
			}
		}
	}
}

// serve meets wants up to the first that has to wait and can hope to be met, which becomes the head.
func (l *Ledger) serve(now time.Time) {
	for l.serveOne(now) {
	}
}

func (l *Ledger) serveOne(now time.Time) bool {
	if l.head, l.first = nil, nil; len(l.queue) == 0 {
		return false
	}
	l.markHopeless(now)
	free, obtainable, withheld := l.Free(), l.obtainable(), l.withheld()
	for w := range l.ordered {
		switch mayGo := l.head == nil && (l.first == nil || w.from.inTheWay()); {
		case w.need() <= 0, mayGo && l.fits(w, free):
			l.meet(w)
			return true
		case w.hopeless:
			continue
		case mayGo && l.fits(w, obtainable-w.from.trimmable()):
			l.head = w
		}
		if l.first == nil && w.total <= l.Ceiling(w.from)-withheld {
			l.first = w
		}
	}
	return false
}

// markHopeless finds the wants that have waited long for memory that no trim or sleep can bring. Its holder may keep that for ever.
func (l *Ledger) markHopeless(now time.Time) {
	overdue := func(w *want) bool { return now.Sub(w.arrived) >= doubt*l.timing.Deadlock }
	if !overdue(l.queue[0]) { // It is the oldest.
		return
	}
	assured, _ := l.reach(now)
	for _, w := range l.queue {
		w.hopeless = overdue(w) && !l.fits(w, assured-w.from.trimmable())
	}
}

func (l *Ledger) fits(w *want, free int) bool {
	return w.need() <= free && w.total <= l.Ceiling(w.from)
}

func (l *Ledger) meet(w *want) {
	bytes := max(w.need(), 0)
	l.raise(w.from, bytes)
	l.tell(Notice{To: w.from, Kind: Granted, Bytes: bytes, Want: w.id, Last: true})
	l.dequeue(func(other *want) bool { return other == w })
}

// obtainable is what would be free if waiters were trimmed, and the other members gave up all that they may be asked for.
func (l *Ledger) obtainable() int {
	free := l.Free()
	for _, m := range l.members {
		switch {
		case m.Silent:
		case m.Lost:
			free += m.Held
		case m.waits():
			free += m.trimmable()
		default:
			free += m.above()
		}
	}
	return free
}

// withheld is what silent members hold of the others' ceilings.
func (l *Ledger) withheld() (bytes int) {
	for _, m := range l.members {
		if m.Silent {
			bytes += m.unguaranteed()
		}
	}
	return bytes
}

// handOver gives a gradual head what is free, once sleeps that are under way will bring the rest. No other want gets
// a part of what it needs, so two of them cannot each get half.
func (l *Ledger) handOver() {
	w, free := l.head, l.Free()
	if w == nil || !w.gradual || free <= 0 || w.need() > free+l.coming(w) {
		return
	}
	l.raise(w.from, free)
	w.stalled = false
	l.tell(Notice{To: w.from, Kind: Granted, Bytes: free, Want: w.id})
}
