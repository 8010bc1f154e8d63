// Package ledger is the policy of a budget that processes share: who gets memory, and who gives it up. It does no I/O
// and reads no clock. Its owner reports what members have said, calls [Ledger.Settle], and delivers the notices.
//
// # Glossary
//
//   - A member holds what it has been granted and not returned. The grants add up to at most the budget.
//   - A take asks for free memory, and is answered at once. A want waits in the queue, and sets the resorts going. Both
//     name the total that the member is to hold, so they stay right when they cross a grant or a return.
//   - A survey asks a member what it could spare. One that does not answer it is silent, and is not counted on.
//   - An errand is a trim or an eviction. A member has one at a time.
//   - A member is lost when its connection has ended. It holds its share until its process is known to have gone.
//     It is silent too while that is not to be expected, as when the process is stopped.
//   - The head is the first want that the members who are not waiting could satisfy. Those before it need the memory of
//     other waiters, so members that have memory in use pass them. Anybody passes one that needs a silent member's.
//   - A want is hopeless when it has waited long, and trims and sleeps cannot meet it. It keeps its place, but is not the head and
//     holds up no other.
//   - A want is stuck when it has waited for a while, and its member has memory in use.
//
// # The queue
//
// Wants within a guarantee come first, then those from inside a turn, for whose end others may be waiting, and then the rest.
// Each class is in order of arrival. For the head, rounds of these steps follow each other until it is met:
//
//  1. Survey the members that hold more than their guarantee.
//  2. Trim those with idle memory.
//  3. Have those that can evict do so.
//  4. Put idle members to sleep, least recently used first, and then those in a turn, once that has ended.
//
// A step is left out if all of them together could not be enough.
package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// MaxWants is how many a member may have in the queue.
const MaxWants = 16

// Timing is the ledger's durations.
type Timing struct {
	// Grace is how long a new ledger grants nothing, so that the members of an earlier one can report what they hold.
	Grace time.Duration
	// Poll is the pause between rounds for a want, and Heartbeat that between surveys of all the members.
	Poll, Heartbeat time.Duration
	// Patience is how long the answer to a survey or an errand is waited for.
	Patience time.Duration
	// Deadlock is how long members may wait for each other's memory before one is refused.
	Deadlock time.Duration
}

// State is where a member stands with turns.
type State uint8

// The states.
const (
	Running State = iota // it has never had a turn
	Idle
	Waking // it waits for a turn to begin
	InTurn
	Asleep
)

// Member is one process's account. The owner fills in the exported fields before Join, and only reads them afterwards.
type Member struct {
	Guarantee, Held int
	Evicts          bool
	GivesUp         bool // It ends its own waits in time, and frees nothing when refused. So it is part of no deadlock.
	State           State
	Silent, Lost    bool

	wants            []*want   // those of the queue that are its own
	spare, sleepless int       // by its last survey
	surveyed, sent   time.Time // of the survey and the errand that it has not answered; zero if there is none
	lastTurn         time.Time // when its state last changed
	sleepBegan       time.Time // zero unless it has the order and no turn is in the way
	overdue          bool      // that sleep has taken so long that it is no longer counted on
	sleepOrdered     bool
	sleepFor         *want     // nil once that order has been called off
	noSleepBefore    time.Time // after a sleep, which may have given nothing back

	ceiling  int // as it was last told
	refused  bool
	prospect int // that it was told with the refusal
}

// above is what the member holds beyond its guarantee. Nothing else is ever asked of it.
func (m *Member) above() int { return max(m.Held-m.Guarantee, 0) }

// inTheWay reports whether the member uses memory that others may be waiting for.
func (m *Member) inTheWay() bool { return m.above() > m.trimmable() }

// waits reports whether the member has a want that is not met.
func (m *Member) waits() bool {
	lack, _ := m.Waiting()
	return lack > 0
}

// Waiting gives the most that any of the member's wants lacks, and the most that any would have it hold.
func (m *Member) Waiting() (lack, total int) {
	for _, w := range m.wants {
		lack, total = max(lack, w.need()), max(total, w.total)
	}
	return lack, total
}

func (m *Member) responsive() bool { return !m.Silent && !m.Lost }

func (m *Member) owesSurvey() bool { return m.responsive() && !m.surveyed.IsZero() }

// activeGuarantee is what the member keeps from the others' ceilings.
func (m *Member) activeGuarantee() int {
	if m.Lost {
		return 0
	}
	return m.Guarantee
}

// unguaranteed is what the member holds of the others' ceilings.
func (m *Member) unguaranteed() int { return max(m.Held-m.activeGuarantee(), 0) }

// Kind is what a notice says.
type Kind uint8

// The kinds.
const (
	Granted    Kind = iota // Bytes towards a Want, which has left the queue if Last is set
	Taken                  // the answer to a take: Bytes, or a refusal with the Prospect
	Room                   // takes are worth trying again, and the member can hold up to Bytes
	Stalled                // the resorts have not been enough for a Want
	Deadlocked             // a Want is refused
	Survey
	Trim  // give back up to Bytes that are idle
	Evict // free up to Bytes
	Sleep // as soon as no turn is open
	Stay  // calls off a Sleep
	WentSilent
)

// Notice is something to tell a member.
type Notice struct {
	To       *Member
	Kind     Kind
	Bytes    int
	Want     uint64
	Last     bool
	Refused  bool
	Prospect int
}

// Ledger is not safe for concurrent use.
type Ledger struct {
	budget int
	timing Timing
	opens  time.Time // the end of the grace
	open   bool

	members     []*Member
	held        int     // by all of them
	guaranteed  int     // to those that are not lost
	queue       []*want // in order of arrival
	head, first *want   // as of the last Settle; the first is the earliest that could ever be met
	nextSurvey  time.Time
	notices     []Notice
}

// New makes a ledger with no members.
func New(budget int, timing Timing, now time.Time) *Ledger {
	return &Ledger{budget: budget, timing: timing, opens: now.Add(timing.Grace), nextSurvey: now.Add(timing.Heartbeat)}
}

// Free is the part of the budget that nobody holds. It is negative if members have reported more than there is.
func (l *Ledger) Free() int { return l.budget - l.held }

// Ceiling is the most that m can hold beside the others' guarantees.
func (l *Ledger) Ceiling(m *Member) int { return l.budget - l.guaranteed + m.activeGuarantee() }

func (l *Ledger) raise(m *Member, bytes int) { m.Held, l.held = m.Held+bytes, l.held+bytes }

// Join adds a member. One that holds memory from an earlier ledger is never refused, but its guarantee is cut to what is left.
func (l *Ledger) Join(m *Member, now time.Time) error {
	left := l.budget - l.guaranteed
	if m.Guarantee > left && m.Held == 0 {
		return fmt.Errorf("a guarantee of %s does not fit: the budget is %s, and other guarantees leave %s of it",
			bytesize.Format(m.Guarantee), bytesize.Format(l.budget), bytesize.Format(left))
	}
	m.Guarantee, m.ceiling, m.lastTurn = min(m.Guarantee, left), left, now
	l.members, l.held, l.guaranteed = append(l.members, m), l.held+m.Held, l.guaranteed+m.activeGuarantee()
	return nil
}

// Lose notes that a member's connection has ended.
func (l *Ledger) Lose(m *Member) {
	l.guaranteed -= m.activeGuarantee()
	m.Lost, m.Silent, m.sleepOrdered, m.sleepFor = true, false, false, nil
	l.dequeue(func(w *want) bool { return w.from == m })
}

// SetLingering says whether a lost member may keep its share for long, so that no want holds up others to wait for it.
func (l *Ledger) SetLingering(m *Member, lingers bool) { m.Silent = lingers }

// Remove frees the share of a member whose memory has gone back to the device.
func (l *Ledger) Remove(m *Member) {
	l.Lose(m)
	l.held -= m.Held
	l.members = slices.DeleteFunc(l.members, func(other *Member) bool { return other == m })
}

// Return takes back part of a grant.
func (l *Ledger) Return(m *Member, bytes int) error {
	if bytes < 0 || bytes > m.Held {
		return fmt.Errorf("it returned %d bytes, and holds %d", bytes, m.Held)
	}
	l.raise(m, -bytes)
	m.spare = max(m.spare-bytes, 0)
	return nil
}

// SetState notes the start or the end of a turn.
func (l *Ledger) SetState(m *Member, state State, now time.Time) {
	if m.State, m.lastTurn = state, now; state != Asleep {
		m.noSleepBefore = time.Time{}
	}
}

// Surveyed notes the answer to a survey: the bytes that m could give back at once, and those that it would keep in a sleep.
// It reports whether Settle is due, so that a survey costs one call of that and not one for each member.
func (l *Ledger) Surveyed(m *Member, spare, sleepless int) (settle bool) {
	m.spare, m.sleepless, m.surveyed, m.Silent = spare, sleepless, time.Time{}, false
	return len(l.queue) > 0 && !slices.ContainsFunc(l.members, (*Member).owesSurvey)
}

// ErrandDone notes the end of a trim or an eviction.
func (l *Ledger) ErrandDone(m *Member) { m.sent, m.spare = time.Time{}, 0 }

// SleepDone notes that an order to sleep has been carried out, has failed, or has been dropped after a Stay.
func (l *Ledger) SleepDone(m *Member, now time.Time) {
	if m.sleepFor != nil {
		m.noSleepBefore = now.Add(l.timing.Patience)
	}
	m.sleepOrdered, m.sleepFor = false, nil
}

// Settle does all that is due, and returns the notices since its last call. Call it again by next at the latest.
func (l *Ledger) Settle(now time.Time) (notices []Notice, next time.Time) {
	l.checkAnswers(now)
	if l.open = !now.Before(l.opens); l.open {
		l.serve(now)
		for l.breakDeadlock(now) {
			l.serve(now)
		}
		l.pursue(now)
		l.handOver()
	}
	l.announceRoom()
	notices, l.notices = l.notices, nil
	return notices, l.nextDue(now)
}

func (l *Ledger) tell(n Notice) { l.notices = append(l.notices, n) }

func (l *Ledger) checkAnswers(now time.Time) {
	for _, m := range l.members {
		if m.owesSurvey() && now.Sub(m.surveyed) >= l.timing.Patience {
			m.Silent = true
			l.tell(Notice{To: m, Kind: WentSilent})
		}
		if !m.fallingAsleep() {
			m.sleepBegan = time.Time{}
		} else if m.sleepBegan.IsZero() {
			m.sleepBegan = now
		}
		m.overdue = m.fallingAsleep() && now.Sub(m.sleepBegan) >= doubt*l.timing.Patience
	}
	if !now.Before(l.nextSurvey) {
		l.nextSurvey = now.Add(l.timing.Heartbeat)
		l.survey(now, func(*Member) bool { return true }) // It is also how a stopped member is found.
	}
}

func (l *Ledger) announceRoom() {
	for _, m := range l.members {
		ceiling := l.Ceiling(m)
		if !m.Lost && (ceiling != m.ceiling || m.refused && l.mayTake(m) && l.Free() > m.prospect) {
			m.ceiling, m.refused = ceiling, false
			l.tell(Notice{To: m, Kind: Room, Bytes: ceiling})
		}
	}
}

func (l *Ledger) nextDue(now time.Time) time.Time {
	if len(l.queue) > 0 || !l.open || slices.ContainsFunc(l.members, func(m *Member) bool { return m.Lost && !m.Silent }) {
		return now.Add(l.timing.Poll)
	}
	return l.nextSurvey
}
