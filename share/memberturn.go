package share

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

// firstHoldBack is how long a new turn waits behind open ones, of which none ends, before it is taken to be part of one.
const firstHoldBack = time.Second

// turns is under Member.mu. The member itself sees to it that it never sleeps inside a turn, so a turn of one that is awake
// begins with no word from the keeper.
type turns struct {
	state   ledger.State
	changes uint64 // of state
	open    int
	moving  bool // a sleep or a wake is under way
	wakes   uint64
	// sleepFor is the keeper that waits for a sleep that has not begun. New turns wait too, or it might never come.
	sleepFor *keeperLink
	holdBack time.Duration
	lastEnd  time.Time // of a turn, or when the sleep was ordered
}

// turnKey finds in a context whether a turn of the member has ended.
type turnKey struct{ m *Member }

// BeginTurn returns when the member's memory is on the device, where it stays until end is called. From a member's first
// call on, even one that fails, its pools may be put to sleep whenever no turn is open, so touch their memory only in one.
// Work that is still queued at the end is waited for. Buffers keep their addresses, and graphs stay valid.
//
// Turns may overlap. While another member waits for this one to sleep, a new turn waits too, unless ctx is, or comes
// from, the inside of an open one. Inside ends with ctx. Calling end again does nothing.
//
// If the memory can never fit, the error is [gpumem.ErrOutOfMemory]. A failure loses no contents, and needs no end.
func (m *Member) BeginTurn(ctx context.Context) (inside context.Context, end func(), err error) {
	if m == nil || m.dev == nil {
		err = errNoMember
	} else if err = callargs.CheckContext(ctx); err == nil {
		err = m.beginTurn(ctx)
	}
	if err != nil {
		return ctx, func() {}, fail(err, "begin a turn")
	}
	ended := new(atomic.Bool)
	return context.WithValue(ctx, turnKey{m}, ended), sync.OnceFunc(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		ended.Store(true)
		m.endTurn()
	}), nil
}

func (m *Member) beginTurn(ctx context.Context) error {
	outerEnded, nested := ctx.Value(turnKey{m}).(*atomic.Bool)
	m.mu.Lock()
	defer m.mu.Unlock()
	for wakes := m.wakes; ; m.awaitTurnChange(ctx) {
		switch {
		case m.life.Err() != nil:
			return errMemberClosed
		case ctx.Err() != nil:
			return ctx.Err()
		case m.open > 0 && (m.sleepFor == nil || nested && !outerEnded.Load() || wakes != m.wakes || m.stopHoldingBack()):
			m.open++
			return nil
		case m.open > 0 || m.moving:
		case m.state == ledger.Asleep || m.grant.Bytes() < m.config.TurnSize:
			return m.wake(ctx)
		default:
			m.open++
			m.setState(ledger.InTurn)
			return nil
		}
	}
}

// stopHoldingBack lets a turn in that an open one may be waiting for. The time doubles, so that the sleep comes in the end.
func (m *Member) stopHoldingBack() bool {
	if time.Since(m.lastEnd) < m.holdBack {
		return false
	}
	m.holdBack *= 2
	return true
}

func (m *Member) awaitTurnChange(ctx context.Context) {
	if m.open > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, m.lastEnd.Add(m.holdBack))
		defer cancel()
	}
	m.awaitChange(ctx.Done())
}

// wake opens a turn once the memory is back. It lets go of the lock meanwhile.
func (m *Member) wake(ctx context.Context) error {
	m.moving = true
	m.setState(ledger.Waking)
	m.errands.Add(1)
	defer m.errands.Done()
	m.mu.Unlock()
	w := m.newWant(true)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	err := m.budget.Resume(ctx, w, m.config.TurnSize)
	m.mu.Lock()

	w.close()
	if err == nil {
		m.moving, m.open, m.wakes, m.lastEnd = false, 1, m.wakes+1, time.Now()
		m.setState(ledger.InTurn)
		m.announce()
		return nil
	}
	m.settle()
	if m.life.Err() != nil {
		return errMemberClosed
	}
	return err
}

func (m *Member) endTurn() {
	if m.open--; m.sleepFor != nil {
		m.lastEnd = time.Now()
	}
	if m.open == 0 {
		m.setState(ledger.Idle)
		m.sleepIfOrdered()
	}
}

// settle follows a sleep, or a wake that has failed.
func (m *Member) settle() {
	m.moving = false
	if m.budget.Resting() {
		m.setState(ledger.Asleep)
	} else {
		m.setState(ledger.Idle)
	}
	m.sleepIfOrdered()
	m.announce()
}

func (m *Member) setState(state ledger.State) {
	m.state, m.changes = state, m.changes+1
	m.nudge()
}

func (m *Member) orderSleep(k *keeperLink) {
	if m.state == ledger.Running || m.life.Err() != nil {
		m.answerSleep(k, errors.New("the member does not take turns"))
		return
	}
	m.sleepFor, m.holdBack, m.lastEnd = k, firstHoldBack, time.Now()
	m.sleepIfOrdered()
}

func (m *Member) cancelSleep() {
	if m.sleepFor != nil {
		m.answerSleep(m.sleepFor, nil)
		m.sleepFor = nil
	}
}

func (m *Member) sleepIfOrdered() {
	k := m.sleepFor
	if k == nil || m.open > 0 || m.moving || m.life.Err() != nil {
		return
	}
	m.sleepFor, m.moving = nil, true
	m.errands.Go(func() {
		err := m.budget.Rest(m.life)
		m.mu.Lock()
		defer m.mu.Unlock()
		m.returnUnused(k) // before the next turn can claim it
		m.answerSleep(k, err)
		m.settle()
	})
}

func (m *Member) answerSleep(k *keeperLink, failure error) {
	answer := budgetMessage{Op: opSleep}
	if failure != nil {
		answer.Text = fmt.Sprintf("%.1000s", failure)
	}
	m.post(k, answer)
}
