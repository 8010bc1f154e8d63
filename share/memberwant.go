package share

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

// answerPatience bounds the wait for an answer that a keeper gives at once unless it is stopped.
const answerPatience = 250 * time.Millisecond

// lender is a member as its allocators see it.
type lender struct{ m *Member }

// Borrow implements quota.Lender.
func (l lender) Borrow(total int) {
	m := l.m
	m.mu.Lock()
	defer m.mu.Unlock()
	ctx, cancel := context.WithTimeout(m.life, m.patience)
	defer cancel()
	for k, asked := m.keeper, false; k != nil && k == m.keeper && m.grant.Bytes() < total && ctx.Err() == nil; {
		if !k.borrowing {
			if asked {
				return
			}
			k.borrowing, asked = true, true
			m.post(k, budgetMessage{Op: opBorrow, Total: total})
		}
		if !m.awaitChange(ctx.Done()) && k.borrowing && k == m.keeper {
			m.grant.SetProspect(0) // No other request waits until the answer has come.
		}
	}
}

// Refunded implements quota.Lender.
func (l lender) Refunded() {
	l.m.refunded.Store(true)
	l.m.nudge()
}

// Holders implements core.Keeper.
func (l lender) Holders() string {
	m := l.m
	m.mu.Lock()
	defer m.mu.Unlock()
	const gone = "the shared budget's keeper has gone, and no more is granted until it is back"
	k := m.keeper
	if k == nil {
		return gone
	}
	if k.holdersDue.IsZero() {
		k.holdersDue = time.Now().Add(m.patience)
		m.post(k, budgetMessage{Op: opHolders})
	}
	ctx, cancel := context.WithDeadline(context.Background(), k.holdersDue)
	defer cancel()
	for k == m.keeper {
		if k.holdersDue.IsZero() {
			return k.holders
		}
		if !m.awaitChange(ctx.Done()) {
			return "the shared budget's keeper is not answering"
		}
	}
	return gone
}

// NewWant implements core.Keeper.
func (l lender) NewWant(gradual bool) core.Want { return l.m.newWant(gradual) }

// post needs the lock.
func (m *Member) post(k *keeperLink, message budgetMessage) {
	k.outbox = append(k.outbox, message)
	m.nudge()
}

// want is under Member.mu.
type want struct {
	m       *Member
	id      uint64
	gradual bool
	total   int
	sent    int         // the total that the keeper has, or 0
	told    core.Answer // the keeper's last word
}

func (m *Member) newWant(gradual bool) *want {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastWant++
	w := &want{m: m, id: m.lastWant, gradual: gradual, told: core.Searching}
	m.wants[w.id] = w
	return w
}

// Ask implements core.Want.
func (w *want) Ask(total int) core.Answer {
	w.m.mu.Lock()
	defer w.m.mu.Unlock()
	return w.ask(total)
}

func (w *want) ask(total int) core.Answer {
	if total != w.total {
		w.total = total
		w.m.nudge()
	}
	return w.answer()
}

func (w *want) answer() core.Answer {
	switch m := w.m; {
	case w.total <= m.grant.Bytes():
		return core.Met
	case m.life.Err() != nil:
		return core.Left
	case m.keeper == nil && w.told != core.Deadlocked:
		return core.Unreachable
	}
	return w.told
}

// Close implements core.Want.
func (w *want) Close() {
	w.m.mu.Lock()
	defer w.m.mu.Unlock()
	w.close()
}

func (w *want) close() {
	delete(w.m.wants, w.id)
	lender{w.m}.Refunded()
}

// forgotten notes that no keeper has the want. It is sent again if it still lacks something.
func (w *want) forgotten() {
	if w.sent = 0; w.told != core.Deadlocked {
		w.told = core.Searching
	}
}

// noteAnswer needs the lock.
func (m *Member) noteAnswer(message budgetMessage) {
	switch w := m.wants[message.Want]; {
	case w == nil:
		m.refunded.Store(true) // A grant has crossed the want's withdrawal.
	case message.Op == opDeadlock:
		w.told = core.Deadlocked
	case w.told == core.Deadlocked:
	case message.Op == opStall:
		w.told = core.Stalled
	case message.Last:
		w.forgotten()
	default:
		w.told = core.Coming
	}
}

// wantNews brings the keeper's queue up to date. The wants for which that has no place yet follow in order.
func (m *Member) wantNews(k *keeperLink) (news []budgetMessage) {
	for id := range k.filed {
		if m.wants[id] == nil {
			delete(k.filed, id)
			news = append(news, budgetMessage{Op: opWant, Want: id})
		}
	}
	for _, id := range slices.Sorted(maps.Keys(m.wants)) {
		w := m.wants[id]
		isNews := w.total != w.sent && (w.sent > 0 || w.total > m.grant.Bytes()) && w.told != core.Deadlocked
		if isNews && (k.filed[id] || len(k.filed) < ledger.MaxWants) {
			w.sent, k.filed[id] = w.total, true
			news = append(news, budgetMessage{Op: opWant, Want: id, Total: w.total, Gradual: w.gradual})
		}
	}
	return news
}
