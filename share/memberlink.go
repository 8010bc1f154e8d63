package share

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

const (
	// rejoinInterval is well within a new keeper's grace. A server that has refused is tried less often.
	rejoinInterval, refusedInterval = 50 * time.Millisecond, time.Second
	// returnDelay lets an allocator that trades some memory for other keep its grant.
	returnDelay = 50 * time.Millisecond
)

// keeperLink is one connection of a member. Its writer sends what has changed since it last looked, so nothing piles up while
// the keeper is stopped. The fields after step are under Member.mu.
type keeperLink struct {
	link
	step int

	outbox     []budgetMessage // questions and answers, of which each kind has one open at a time
	stateSent  uint64          // turns.changes
	filed      map[uint64]bool // the wants that the keeper may have
	returned   int             // bytes that the grant has lost, and that the keeper has yet to hear of
	borrowing  bool
	leaving    bool      // the keeper takes back a grant that is still on its way
	holdersDue time.Time // zero unless that question is open
	holders    string
	inProgress map[string]bool // the keeper's orders
}

// enrol connects, and tells the keeper what the member holds.
func (m *Member) enrol(ctx context.Context) (*keeperLink, error) {
	l, err := m.dial(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { l.Close() })
	welcome, err := m.introduce(l)
	if !stop() {
		err = fmt.Errorf("the keeper has not answered: %w", ctx.Err())
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	k := &keeperLink{link: l, step: max(welcome.Step, 1), filed: map[uint64]bool{}, inProgress: map[string]bool{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.keeper = k
	m.noteRoom(welcome.Limit)
	m.refunded.Store(true)
	m.announce()
	return k, nil
}

func (m *Member) introduce(l link) (answer budgetMessage, err error) {
	c := &m.config
	err = l.send(request{Op: opJoin, Token: m.token, Name: c.Name, Guarantee: c.Guarantee, Evicts: c.Evict != nil, Total: m.grant.Bytes()})
	if err == nil {
		answer, err = receiveBudgetMessage(l)
	}
	switch {
	case err != nil:
		return answer, fmt.Errorf("%w: %w", ErrPeerGone, err)
	case answer.Error == nil:
		return answer, nil
	case answer.Error.Code == codeUnknownOp:
		return answer, fmt.Errorf("%w: the server is an older release, which keeps no budget; upgrade it", errors.ErrUnsupported)
	}
	return answer, &refusal{answer.Error.Code, display.Short(answer.Error.Message, 1000)}
}

// stayJoined runs one connection after another, until the member is closed and has no memory.
func (m *Member) stayJoined(k *keeperLink) {
	defer close(m.left)
	for k != nil {
		err := m.converse(k)
		if m.finished() {
			return
		}
		if m.life.Err() == nil { // A member that has closed only waits for its memory to go.
			m.dev.Logger().Warn("lost the budget's keeper; going on within the grant", "grant", m.grant.Bytes(), "error", err)
		}
		k = m.rejoin()
	}
}

// finished is for a member with no connection, which need not report what it returns.
func (m *Member) finished() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.life.Err() != nil {
		m.grant.Lower(0)
	}
	return m.mayLeave()
}

// mayLeave waits for the grant to be empty, since an open allocator could still reserve what is left of it. It needs the lock.
func (m *Member) mayLeave() bool {
	return m.life.Err() != nil && (!m.shared.Load() || m.grant.Bytes() == 0)
}

// rejoin is nil if the member has finished meanwhile.
func (m *Member) rejoin() *keeperLink {
	for warned := false; ; {
		time.Sleep(rejoinInterval)
		if m.finished() {
			return nil
		}
		ctx, cancel := context.WithTimeout(context.Background(), ioTimeout)
		k, err := m.enrol(ctx)
		cancel()
		switch {
		case err == nil:
			m.dev.Logger().Info("joined the budget again", "grant", m.grant.Bytes())
			return k
		case errors.Is(err, ErrPeerGone), errors.Is(err, context.DeadlineExceeded):
			continue
		case !warned:
			m.dev.Logger().Warn("could not join the budget again", "error", err)
			warned = true
		}
		time.Sleep(refusedInterval)
	}
}

// converse returns when the connection has ended.
func (m *Member) converse(k *keeperLink) error {
	ended, written := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(written)
		if m.write(k, ended) != nil {
			k.Close()
		}
	}()
	var err error
	for err == nil {
		var message budgetMessage
		if message, err = receiveBudgetMessage(k.link); err == nil {
			m.obey(k, message)
		}
	}
	k.Close()
	close(ended)
	<-written

	m.mu.Lock()
	defer m.mu.Unlock()
	m.keeper = nil
	m.grant.SetProspect(0)
	m.cancelSleep()
	for _, w := range m.wants {
		w.forgotten()
	}
	m.announce()
	return err
}

// obey waits for nothing, since an allocator may hold its locks while it waits for the next message.
func (m *Member) obey(k *keeperLink, message budgetMessage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if k.leaving {
		return
	}
	switch message.Op {
	case opBorrow:
		m.grant.Raise(message.Bytes)
		if k.borrowing = false; message.Refused {
			m.setProspect(message.Free)
		} else {
			m.setProspect(core.MaxSize)
		}
	case opGrant:
		m.grant.Raise(message.Bytes)
		m.noteAnswer(message)
	case opStall, opDeadlock:
		m.noteAnswer(message)
	case opRoom:
		m.noteRoom(message.Limit)
	case opHolders:
		k.holdersDue, k.holders = time.Time{}, display.Short(message.Text, 4096)
	case opSurvey, opTrim, opEvict:
		m.startErrand(k, message)
		return
	case opSleep:
		m.orderSleep(k)
	case opStay:
		m.cancelSleep()
	}
	m.announce()
}

func (m *Member) noteRoom(limit int) {
	m.grant.SetCeiling(limit)
	m.setProspect(core.MaxSize)
}

func (m *Member) setProspect(bytes int) {
	if m.life.Err() == nil {
		m.grant.SetProspect(bytes)
	}
}

// write returns nil once the member has left, or the connection has ended.
func (m *Member) write(k *keeperLink, ended <-chan struct{}) error {
	var returnDue <-chan time.Time
	for overdue := false; ; overdue = false {
		select {
		case <-ended:
			return nil
		case <-m.news:
		case <-returnDue:
			returnDue, overdue = nil, true
		}
		if returnDue == nil && m.refunded.Swap(false) {
			returnDue = time.After(returnDelay)
		}
		for _, message := range m.takeNews(k, overdue) {
			if err := k.send(message); err != nil {
				return err
			}
			if message.Op == opLeave {
				return k.SetReadDeadline(time.Now().Add(k.timeout)) // The keeper hangs up, unless it is stopped.
			}
		}
	}
}

// takeNews puts answers last, so that the keeper has seen what an order has brought when it learns of its end.
func (m *Member) takeNews(k *keeperLink, returnDue bool) (news []budgetMessage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	bytes := k.returned + m.lowerGrant(k, returnDue)
	k.returned = 0
	if k.leaving = m.mayLeave(); k.leaving {
		return []budgetMessage{{Op: opLeave}}
	}
	if bytes > 0 {
		news = append(news, budgetMessage{Op: opReturn, Bytes: bytes})
	}
	if k.stateSent != m.changes {
		k.stateSent, news = m.changes, append(news, budgetMessage{Op: opState, State: stateNames[m.state]})
	}
	news = append(append(news, m.wantNews(k)...), k.outbox...)
	k.outbox = nil
	return news
}

// returnUnused follows an order of k's. The next keeper would never learn of it, if k has gone. It needs the lock.
func (m *Member) returnUnused(k *keeperLink) {
	if k == m.keeper {
		k.returned += m.grant.Lower(m.promised())
	}
}

// lowerGrant returns all that is unused after a Close, step by step during a sleep, and otherwise what has been unused for a while.
func (m *Member) lowerGrant(k *keeperLink, returnDue bool) int {
	keep, used := m.promised(), m.budget.Meter().Used()
	switch {
	case m.life.Err() != nil:
	case m.moving && m.grant.Bytes()-used >= k.step:
	case returnDue && m.state == ledger.Idle:
		keep = max(keep, bytesize.RoundUp(used, k.step), m.config.TurnSize)
	case returnDue:
		keep = max(keep, bytesize.RoundUp(used, k.step))
	default:
		return 0
	}
	return m.grant.Lower(keep)
}

// promised is the grant that must stay, used or not. It needs the lock.
func (m *Member) promised() int {
	if m.life.Err() != nil {
		return 0
	}
	keep := m.config.Guarantee
	if m.open > 0 {
		keep = max(keep, m.config.TurnSize)
	}
	for _, w := range m.wants {
		if answer := w.answer(); answer == core.Met || answer == core.Coming {
			keep = max(keep, w.total)
		}
	}
	return keep
}
