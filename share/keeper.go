package share

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

// WithBudget makes the server the keeper of a budget of so many bytes of its device's memory, which processes share through
// [Join]. The server's own allocators count only if they use the budget of [Server.Join].
//
// The keeper lists its members, and the clients that map memory of the budget, in a file beside the socket, so that the next
// server there knows what they still hold. It logs what it does to the device's logger.
func WithBudget(bytes int) ListenOption {
	return func(s *listenSettings) {
		s.budget = &budgetSettings{bytes: bytes, timing: defaultTiming, absence: defaultAbsence}
	}
}

type budgetSettings struct {
	bytes  int
	timing ledger.Timing
	// absence is how long a running process keeps its share with no connection.
	absence time.Duration
	// ownGivesUp is set for gpumem serve, whose own member's wants are loads with a deadline.
	ownGivesUp bool
}

var defaultTiming = ledger.Timing{
	Grace: 5 * rejoinInterval, Poll: 20 * time.Millisecond, Heartbeat: time.Second, Patience: time.Second, Deadlock: 3 * time.Second,
}

const defaultAbsence = 5 * time.Second

// check passes nil, which is no budget.
func (s *budgetSettings) check(dev *core.Device) error {
	switch {
	case s == nil:
		return nil
	case s.bytes < bytesize.GPUPage:
		return fmt.Errorf("the budget of %d bytes is less than one page of %s", s.bytes, bytesize.Format(bytesize.GPUPage))
	case s.bytes > dev.Info().Memory:
		return fmt.Errorf("the budget of %s is more than the device's %s", bytesize.Format(s.bytes), bytesize.Format(dev.Info().Memory))
	}
	return nil
}

// grantStep is coarse enough to keep requests rare, and small beside the budget.
func (s *budgetSettings) grantStep() int {
	return min(bytesize.RoundUp(s.bytes/128, bytesize.GPUPage), 64*bytesize.MiB)
}

// keeper connects a ledger to the members' sockets, their processes and the clock.
type keeper struct {
	*budgetSettings
	life context.Context
	log  *slog.Logger

	mu       sync.Mutex
	ledger   *ledger.Ledger
	accounts []*account // in order of joining
	byMember map[*ledger.Member]*account
	roll     roll
	mapped   map[uint64]*mappedChunk // by ID
	timer    *time.Timer
	due      time.Time // when the timer fires; zero once it has
	swept    time.Time // when it last looked at all the members
}

// account is what the keeper knows of a member.
type account struct {
	ledger.Member
	token, name string
	pid         int
	process     *unixsock.Process // nil if its end cannot be seen
	birth       string
	local       bool // from Server.Join, and so it ends with this process
	// clients is set if this is no member, but an earlier server's memory that these processes may still map.
	clients []clientProcess

	link      link
	outbox    chan *budgetMessage // nil once it is lost
	absentAt  time.Time
	rollBytes int // at least what it holds, as the roll has it
}

// newKeeper is nil for no budget.
func newKeeper(life context.Context, settings *budgetSettings, socket string, log *slog.Logger) *keeper {
	if settings == nil {
		return nil
	}
	k := &keeper{
		budgetSettings: settings, life: life, log: log, roll: roll{path: socket + ".members"},
		ledger: ledger.New(settings.bytes, settings.timing, time.Now()), byMember: map[*ledger.Member]*account{},
		mapped: map[uint64]*mappedChunk{},
	}
	k.change(k.readRoll)
	return k
}

// change runs edit under the lock, and then does all that follows from it. Once the server has closed it does nothing,
// so that the roll stays as it is for the next one.
func (k *keeper) change(edit func(now time.Time)) {
	k.settleIf(func(now time.Time) bool {
		edit(now)
		return true
	})
}

// settleIf is change for an edit that reports whether anything can follow from it.
func (k *keeper) settleIf(edit func(now time.Time) bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.life.Err() != nil {
		return
	}
	now := time.Now()
	if !edit(now) {
		return
	}
	notices, next := k.ledger.Settle(now)
	k.updateRoll() // before any grant is sent
	for _, n := range notices {
		if a := k.byMember[n.To]; a != nil {
			k.deliver(a, n)
		}
	}
	switch {
	case k.timer == nil:
		k.due, k.timer = next, time.AfterFunc(next.Sub(now), func() { k.change(k.tick) })
	case k.due.IsZero() || next.Before(k.due):
		k.due = next
		k.timer.Reset(next.Sub(now))
	}
}

func (k *keeper) tick(now time.Time) {
	k.due = time.Time{}
	sweep := now.Sub(k.swept) >= k.timing.Heartbeat
	k.removeTheGone(now, func(a *account) bool { return sweep || a.Lost || a.Held > 0 })
	if sweep {
		k.swept = now
		k.tightenRoll()
	}
}

// removeTheGone looks at the processes of the members that matter, which takes system calls for each. The device has a killed
// one's memory back only once it has exited, and a child of it may keep its connection open.
func (k *keeper) removeTheGone(now time.Time, matters func(*account) bool) {
	for _, a := range slices.Clone(k.accounts) {
		switch {
		case !matters(a):
			continue
		case len(a.clients) > 0:
			if a.keepsClient() {
				continue
			}
			k.note(slog.LevelInfo, "the clients of an earlier server's memory have ended", a)
		case a.process != nil && a.process.Exited():
			k.note(slog.LevelInfo, "a member's process has ended", a)
		case !a.Lost:
			continue
		case k.awaitsLost(a, now):
			continue
		default:
			k.note(slog.LevelWarn, "a lost member has not come back, and its share is free", a)
		}
		k.remove(a)
	}
}

// awaitsLost reports whether a lost member, whose process has not ended, still keeps its share.
func (k *keeper) awaitsLost(a *account, now time.Time) bool {
	stopped := a.process.Stopped()
	k.ledger.SetLingering(&a.Member, stopped)
	if stopped || a.process != nil && unixsock.Exiting(a.pid) {
		a.absentAt = now
		return true
	}
	return now.Sub(a.absentAt) < k.absence
}

func (k *keeper) add(a *account, now time.Time) error {
	if len(k.accounts) >= maxMembers {
		return fmt.Errorf("the budget has %d members, which is the most", maxMembers)
	}
	if err := k.ledger.Join(&a.Member, now); err != nil {
		return err
	}
	k.accounts, k.byMember[&a.Member] = append(k.accounts, a), a
	return nil
}

func (k *keeper) remove(a *account) {
	a.disconnect()
	a.process.Close()
	k.ledger.Remove(&a.Member)
	k.accounts = slices.DeleteFunc(k.accounts, func(other *account) bool { return other == a })
	delete(k.byMember, &a.Member)
	k.roll.stale = k.roll.stale || a.rollBytes > 0
}

func (k *keeper) deliver(a *account, n ledger.Notice) {
	m := budgetMessage{Bytes: n.Bytes, Want: n.Want, Last: n.Last, Refused: n.Refused, Free: n.Prospect}
	switch n.Kind {
	case ledger.Granted:
		m.Op = opGrant
	case ledger.Taken:
		m.Op = opBorrow
	case ledger.Room:
		m = budgetMessage{Op: opRoom, Limit: max(n.Bytes, 0)}
	case ledger.Survey:
		m.Op = opSurvey
	case ledger.Stay:
		m.Op = opStay
	case ledger.Trim:
		m.Op = opTrim
		k.note(slog.LevelDebug, "asked a member for its idle memory", a, "size", bytesize.Format(n.Bytes))
	case ledger.Evict:
		m.Op = opEvict
		k.note(slog.LevelDebug, "asked a member to evict", a, "size", bytesize.Format(n.Bytes))
	case ledger.Sleep:
		m.Op = opSleep
		k.note(slog.LevelInfo, "asked a member to sleep", a)
	case ledger.Stalled:
		m.Op = opStall
		lack, _ := a.Waiting()
		k.note(slog.LevelInfo, "a member waits for memory", a, "wanted", bytesize.Format(lack))
	case ledger.Deadlocked:
		m.Op = opDeadlock
		k.note(slog.LevelWarn, "refused a member, to end a deadlock", a)
	case ledger.WentSilent:
		k.note(slog.LevelWarn, "a member is not answering", a)
		return
	}
	a.send(m)
}

func (k *keeper) note(level slog.Level, event string, a *account, more ...any) {
	if k.log.Enabled(k.life, level) {
		k.log.Log(k.life, level, event, append([]any{"member", display.Printable(a.name), "pid", a.pid, "held", bytesize.Format(a.Held)}, more...)...)
	}
}
