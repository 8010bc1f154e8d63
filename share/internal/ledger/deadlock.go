package ledger

import (
	"slices"
	"time"
)

// doubt is how many times as long the ledger waits where a member may just be slow: for a sleep, and for room that a
// member which is not waiting could make.
const doubt = 10

// breakDeadlock deals with members that hold memory and wait for more. It lets one of them pass the head if that one fits,
// and otherwise refuses one whose memory another waits for. It reports whether it has done either.
//
// A member's other goroutines may yet free memory, so only time can show a deadlock.
func (l *Ledger) breakDeadlock(now time.Time) bool {
	stuck, free := l.stuckWants(now), l.Free()
	if len(stuck) == 0 || l.head != nil && l.fits(l.head, free+l.coming(l.head)) {
		return false
	}
	passes := func(w *want) bool { return l.head != nil && w.from != l.head.from && l.fits(w, free) }
	if at := slices.IndexFunc(stuck, passes); at >= 0 {
		l.meet(stuck[at])
		return true
	}
	stuck = slices.DeleteFunc(stuck, func(w *want) bool { return w.from.GivesUp })
	victim := l.chooseVictim(stuck, now)
	if victim == nil {
		return false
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

// chooseVictim is nil if it is too early, or if no refusal would help another want.
func (l *Ledger) chooseVictim(stuck []*want, now time.Time) *want {
	members, heldByStuck := map[*Member]bool{}, 0
	for _, w := range stuck {
		if !members[w.from] {
			members[w.from], heldByStuck = true, heldByStuck+w.from.above()
		}
	}
	if len(members) < 2 {
		return nil
	}
	patience, helped := l.timing.Deadlock, stuck
	if l.head != nil || l.othersCouldMeet(stuck, members) {
		patience, helped = doubt*patience, l.helpedByRefusals(stuck, members, heldByStuck)
	}
	if len(helped) == 0 || slices.ContainsFunc(stuck, func(w *want) bool { return now.Sub(w.since) < patience }) {
		return nil
	}
	if at := slices.IndexFunc(stuck, func(w *want) bool { return w.total > l.Ceiling(w.from) }); at >= 0 {
		return stuck[at]
	}
	for _, victim := range slices.Backward(stuck) {
		if slices.ContainsFunc(helped, func(w *want) bool { return w.from != victim.from }) {
			return victim
		}
	}
	return nil
}

// othersCouldMeet reports whether the members that are not stuck, silent ones included, hold enough for a stuck want.
func (l *Ledger) othersCouldMeet(stuck []*want, members map[*Member]bool) bool {
	free := l.Free()
	for _, m := range l.members {
		if members[m] {
			free += m.trimmable()
		} else {
			free += m.unguaranteed()
		}
	}
	return slices.ContainsFunc(stuck, func(w *want) bool { return l.fits(w, free-w.from.trimmable()) })
}

// helpedByRefusals lists the wants that the other stuck members' memory would meet. Only the head counts while a stuck want
// has hope, since its member may then finish and free its memory unasked.
func (l *Ledger) helpedByRefusals(stuck []*want, members map[*Member]bool, heldByStuck int) (helped []*want) {
	if !slices.ContainsFunc(stuck, func(w *want) bool { return !w.hopeless }) {
		helped = slices.Clone(stuck)
	}
	if l.head != nil {
		helped = append(helped, l.head)
	}
	return slices.DeleteFunc(helped, func(w *want) bool {
		if members[w.from] {
			return !l.fits(w, l.Free()+heldByStuck-w.from.above())
		}
		return !l.fits(w, l.Free()+heldByStuck)
	})
}
