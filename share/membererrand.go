package share

import (
	"context"
	"time"
)

// trimPatience is how long a trim waits for pending memory. The keeper asks again if it still needs that.
const trimPatience = 100 * time.Millisecond

// startErrand carries out a survey, a trim or an eviction on a goroutine of its own, and answers it. It needs the lock.
func (m *Member) startErrand(k *keeperLink, order budgetMessage) {
	switch {
	case k.inProgress[order.Op]:
		return
	case m.life.Err() != nil || !m.shared.Load():
		m.post(k, budgetMessage{Op: order.Op, Sleepless: m.grant.Bytes()})
		return
	}
	k.inProgress[order.Op] = true
	m.errands.Go(func() {
		answer := budgetMessage{Op: order.Op}
		switch order.Op {
		case opSurvey:
			answer.Spare, answer.Sleepless = m.survey()
		case opTrim:
			m.shed(order.Bytes + k.step) // The step spares the waiter its next request.
		case opEvict:
			m.evict(order.Bytes)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(k.inProgress, order.Op)
		if order.Op != opSurvey {
			m.returnUnused(k)
		}
		m.post(k, answer)
	})
}

func (m *Member) survey() (spare, sleepless int) {
	inUse, sleepless := m.budget.Survey()
	m.mu.Lock()
	defer m.mu.Unlock()
	return max(m.grant.Bytes()-max(inUse, m.promised()), 0), sleepless
}

// shed gives the device back enough idle memory for the grant to fall by bytes.
func (m *Member) shed(bytes int) {
	m.mu.Lock()
	keep := max(m.grant.Bytes()-bytes, m.promised())
	m.mu.Unlock()
	ctx, cancel := context.WithTimeout(m.life, trimPatience)
	defer cancel()
	m.budget.Shed(ctx, keep)
}

func (m *Member) evict(lack int) {
	if m.config.Evict == nil {
		return
	}
	before, _ := m.budget.Survey()
	reserved := m.reserved()
	m.config.Evict(lack)
	after, _ := m.budget.Survey()
	after = min(after, before-(reserved-m.reserved())) // A chunk that has gone was larger than its buffers.
	if after >= before {
		return
	}
	// The member's own waiters need that much less, which the keeper must know before it turns to sleep.
	m.mu.Lock()
	for _, w := range m.wants {
		w.total = max(w.total-(before-after), 0)
	}
	m.announce()
	m.mu.Unlock()
	m.shed(lack)
}
