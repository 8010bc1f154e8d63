package ledger

import (
	"cmp"
	"slices"
	"time"
)

// step is a part of a round.
type step uint8

const (
	stepSurvey step = iota
	stepTrim
	stepEvict
	stepSleep

	stepCount
)

// pursue takes a want through its round as far as the members have answered.
func (l *Ledger) pursue(now time.Time) {
	w := l.pursued(now)
	if w == nil {
		return
	}
	for ; !now.Before(w.resumes) && !l.awaitsAnswers(now); w.step = (w.step + 1) % stepCount {
		switch w.step {
		case stepSurvey:
			l.survey(now, func(m *Member) bool { return m.above() > 0 || m == w.from })
		case stepTrim:
			l.trim(w, now)
		case stepEvict:
			l.evict(w, now)
		case stepSleep:
			l.putToSleep(w, now)
			l.reportStall(w)
			w.rounds, w.resumes = w.rounds+1, now.Add(l.timing.Poll)
		}
	}
}

// pursued is the head. With none it is a hopeless want that an eviction could yet meet, or else the first, since a survey may
// bring hope.
func (l *Ledger) pursued(now time.Time) (first *want) {
	if l.head != nil || len(l.queue) == 0 {
		return l.head
	}
	_, possible := l.reach(now)
	for w := range l.ordered {
		if w.hopeless && l.fits(w, possible-w.from.trimmable()) {
			return w
		}
		first = cmp.Or(first, w)
	}
	return first
}

func (l *Ledger) awaitsAnswers(now time.Time) bool {
	return slices.ContainsFunc(l.members, func(m *Member) bool {
		return m.owesSurvey() || m.responsive() && !m.sent.IsZero() && now.Sub(m.sent) < l.timing.Patience
	})
}

func (l *Ledger) survey(now time.Time, matters func(*Member) bool) {
	for _, m := range l.members {
		if !m.Lost && m.surveyed.IsZero() && matters(m) {
			m.surveyed = now
			l.tell(Notice{To: m, Kind: Survey})
		}
	}
}

// trimmable is what a trim could bring.
func (m *Member) trimmable() int {
	if !m.responsive() {
		return 0
	}
	return min(m.spare, m.above())
}

// sleepable is what a sleep could bring.
func (m *Member) sleepable() int {
	if !m.responsive() || m.overdue || m.State == Running || m.State == Waking {
		return 0
	}
	return max(min(m.above(), m.Held-m.sleepless), 0)
}

// fallingAsleep reports whether nothing but the copies keeps m from sleeping.
func (m *Member) fallingAsleep() bool {
	return m.sleepOrdered && m.State != InTurn && m.State != Waking
}

// coming is what the sleeps that are under way will bring.
func (l *Ledger) coming(w *want) (bytes int) {
	for _, m := range l.members {
		if m != w.from && m.fallingAsleep() {
			bytes += m.sleepable()
		}
	}
	return bytes
}

// prospects is what the resorts could do for a want.
type prospects struct {
	lack int // beyond what is free or coming
	// byTrim, bySleep and byEviction are what each resort could bring together with those before it here.
	byTrim, bySleep, byEviction int
	sleepers                    []*Member
}

func (l *Ledger) prospectsOf(w *want, now time.Time) prospects {
	p := prospects{lack: w.need() - l.Free() - l.coming(w)}
	for _, m := range l.members {
		var trim, sleep, eviction int
		if m != w.from && !m.fallingAsleep() {
			trim = m.trimmable()
			if !m.waits() && m.sleepable() > 0 && !now.Before(m.noSleepBefore) {
				sleep, p.sleepers = m.sleepable(), append(p.sleepers, m)
			}
		}
		if m.Evicts && m.responsive() {
			eviction = m.above()
		}
		p.byTrim, p.bySleep, p.byEviction = p.byTrim+trim, p.bySleep+max(trim, sleep), p.byEviction+max(trim, sleep, eviction)
	}
	return p
}

// reach is what would be free after all trims and sleeps, and after all evictions too.
func (l *Ledger) reach(now time.Time) (assured, possible int) {
	p := l.prospectsOf(&want{from: new(Member)}, now) // It needs nothing, so it lacks minus what is free or coming.
	return p.bySleep - p.lack, p.byEviction - p.lack
}

// trim spares a working member after the first round, unless that settles the matter: it would only map its pages again.
func (l *Ledger) trim(w *want, now time.Time) {
	p := l.prospectsOf(w, now)
	if p.lack <= 0 || w.total > l.Ceiling(w.from) {
		return
	}
	for _, m := range l.members {
		helps := p.byTrim >= p.lack || p.bySleep >= p.lack && m.State != InTurn || p.byEviction >= p.lack && w.rounds == 0
		if helps && m != w.from && !m.fallingAsleep() && m.trimmable() > 0 {
			l.sendErrand(m, Trim, p.lack, now)
		}
	}
}

// evict may ask the want's own member, which would rather lose what it does not need than have another put to sleep.
func (l *Ledger) evict(w *want, now time.Time) {
	p := l.prospectsOf(w, now)
	for _, m := range l.members {
		if p.lack > 0 && p.byEviction >= p.lack && m.Evicts && m.responsive() && m.above() > 0 {
			l.sendErrand(m, Evict, p.lack, now)
		}
	}
}

func (l *Ledger) sendErrand(m *Member, kind Kind, lack int, now time.Time) {
	if m.sent.IsZero() {
		m.sent = now
		l.tell(Notice{To: m, Kind: kind, Bytes: min(lack, m.above())})
	}
}

func (l *Ledger) putToSleep(w *want, now time.Time) {
	p, all := l.prospectsOf(w, now), 0
	for _, m := range p.sleepers {
		all += m.sleepable()
	}
	if all < p.lack || w.total > l.Ceiling(w.from) {
		return
	}
	slices.SortStableFunc(p.sleepers, func(a, b *Member) int {
		return cmp.Or(a.sleepRank()-b.sleepRank(), a.lastTurn.Compare(b.lastTurn))
	})
	for _, m := range p.sleepers {
		if p.lack <= 0 {
			return
		}
		if p.lack -= m.sleepable(); !m.sleepOrdered {
			m.sleepOrdered, m.sleepFor = true, w
			l.tell(Notice{To: m, Kind: Sleep})
		}
	}
}

// sleepRank puts first the members that can sleep now, and then those that have the order already.
func (m *Member) sleepRank() int {
	switch {
	case m.State != InTurn:
		return 0
	case m.sleepOrdered:
		return 1
	}
	return 2
}

// reportStall lets the members know when all the wants must wait, so that they can turn to their own evictors.
func (l *Ledger) reportStall(pursued *want) {
	if l.fits(pursued, l.Free()+l.coming(pursued)) {
		return
	}
	for _, w := range l.queue {
		if !w.stalled {
			w.stalled = true
			l.tell(Notice{To: w.from, Kind: Stalled, Want: w.id})
		}
	}
}
