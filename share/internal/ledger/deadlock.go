package ledger

import (
	"slices"
	"time"
)

// doubt is how many times as long the ledger waits where a member may just be slow: for a sleep, and for the end of a
// deadlock that a member which is not waiting could bring.
const doubt = 10

// breakDeadlock deals with members that hold memory and wait for each other's. It lets one of them pass the head if that
// one fits, and otherwise refuses one. It reports whether it has done either.
//
// A member's other goroutines may yet free memory, so only time can show a deadlock.
func (l *Ledger) breakDeadlock(now time.Time) bool {
	stuck, free, heldByStuck := l.stuckWants(now), l.Free(), 0
	members := map[*Member]bool{}
	for _, w := range stuck {
		if !members[w.from] && (l.head == nil || w.from != l.head.from) {
			heldByStuck += w.from.above()
		}
		members[w.from] = true
	}
	patience := l.timing.Deadlock
	if l.head != nil {
		if l.head.need() > free+heldByStuck || l.fits(l.head, free+l.coming(l.head)) {
			return false
		}
		if at := slices.IndexFunc(stuck, func(w *want) bool { return w.from != l.head.from && l.fits(w, free) }); at >= 0 {
			l.meet(stuck[at])
			return true
		}
		patience *= doubt
	}
	if len(members) < 2 || slices.ContainsFunc(stuck, func(w *want) bool { return now.Sub(w.since) < patience }) {
		return false
	}
	victim := stuck[len(stuck)-1]
	if at := slices.IndexFunc(stuck, func(w *want) bool { return w.total > l.Ceiling(w.from) }); at >= 0 {
		victim = stuck[at]
	}
	l.tell(Notice{To: victim.from, Kind: Deadlocked, Want: victim.id})
	l.dequeue(func(w *want) bool { return w == victim })
	for _, w := range stuck {
		w.since = now // The victim gets the time to free its memory.
	}
	return true
}

// stuckWants lists, in order of arrival, those that have waited for a while and whose members use memory meanwhile.
func (l *Ledger) stuckWants(now time.Time) (stuck []*want) {
	for _, w := range l.queue {
		if w.stalled && !w.from.Silent && w.from.inTheWay() && now.Sub(w.since) >= l.timing.Patience {
			stuck = append(stuck, w)
		}
	}
	return stuck
}
