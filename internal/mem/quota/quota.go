// Package quota counts reserved bytes against limits.
package quota

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/sys/backlog"
)

// Meter counts bytes against one limit. The zero value has no limit.
type Meter struct {
	limit, used, peak atomic.Int64
	grant             atomic.Pointer[Grant] // nil unless another process keeps the budget
}

// Limit is the most that could ever be charged, or 0 when there is no such bound.
func (m *Meter) Limit() int {
	limit := m.OwnLimit()
	if g := m.grant.Load(); g != nil && (limit == 0 || int64(limit) > g.ceiling.Load()) {
		return int(g.ceiling.Load())
	}
	return limit
}

// OwnLimit is what SetLimit has set.
func (m *Meter) OwnLimit() int { return int(m.limit.Load()) }

// SetLimit may leave more in use than it allows; charges fail until enough has been refunded.
func (m *Meter) SetLimit(limit int) { m.limit.Store(int64(limit)) }

// Used is the bytes charged.
func (m *Meter) Used() int { return int(m.used.Load()) }

// Peak is the most bytes that were ever confirmed.
func (m *Meter) Peak() int { return int(m.peak.Load()) }

// Room is how much more can be charged with no further grant. It is negative above a lowered limit.
func (m *Meter) Room() int {
	if g := m.grant.Load(); g != nil {
		return min(m.ownRoom(), g.room())
	}
	return m.ownRoom()
}

// prospect is Room with the grants that are likely to be had.
func (m *Meter) prospect() int {
	if g := m.grant.Load(); g != nil {
		return min(m.ownRoom(), g.room()+int(g.prospect.Load()))
	}
	return m.ownRoom()
}

func (m *Meter) ownRoom() int {
	if limit := m.OwnLimit(); limit > 0 {
		return limit - m.Used()
	}
	return math.MaxInt / 2
}

func (m *Meter) charge(n int) bool {
	if g := m.grant.Load(); g != nil {
		return g.charge(n)
	}
	return m.chargeWithinLimit(int64(n))
}

func (m *Meter) refund(n int) {
	m.used.Add(-int64(n))
	if g := m.grant.Load(); g != nil {
		g.lender.Refunded()
	}
}

func (m *Meter) chargeWithinLimit(n int64) bool {
	for {
		used, limit := m.used.Load(), m.limit.Load()
		if limit > 0 && n > max(limit-used, 0) {
			return false
		}
		if m.used.CompareAndSwap(used, used+n) {
			return true
		}
	}
}

// Account is the meters that one allocator's memory counts on. The first is its own.
type Account []*Meter

// Used is the allocator's own reserved bytes.
func (a Account) Used() int { return a[0].Used() }

// Limit is the least limit of any meter, or more than can be reserved.
func (a Account) Limit() int {
	least := math.MaxInt
	for _, m := range a {
		if limit := m.Limit(); limit > 0 {
			least = min(least, limit)
		}
	}
	return least
}

// Limited reports whether any meter has a limit of its own. A grant is none, since it can grow.
func (a Account) Limited() bool {
	return slices.ContainsFunc(a, func(m *Meter) bool { return m.OwnLimit() > 0 })
}

// Room is the least room of any meter.
func (a Account) Room() int {
	room := math.MaxInt
	for _, m := range a {
		room = min(room, m.Room())
	}
	return room
}

// Prospect is Room with the grants that are likely to be had. It asks nobody.
func (a Account) Prospect() int {
	room := math.MaxInt
	for _, m := range a {
		room = min(room, m.prospect())
	}
	return room
}

// RoomFor is Room after asking for any grant that n bytes need. Like Charge, it is not for use under a spin lock.
func (a Account) RoomFor(n int) int {
	for _, m := range a {
		if g := m.grant.Load(); g != nil {
			g.seek(min(n, a[0].Room()))
		}
	}
	return a.Room()
}

// Charge adds n bytes to every meter, or to none if one lacks the room. It comes before the memory is taken, so
// that no limit is passed even for a moment.
func (a Account) Charge(n int) bool {
	for i, m := range a {
		if !m.charge(n) {
			a[:i].Refund(n)
			return false
		}
	}
	return true
}

// Confirm raises the peaks, once charged memory has really been taken.
func (a Account) Confirm() {
	for _, m := range a {
		for used, peak := m.used.Load(), m.peak.Load(); used > peak; peak = m.peak.Load() {
			m.peak.CompareAndSwap(peak, used)
		}
	}
}

// Refund takes n bytes off every meter.
func (a Account) Refund(n int) {
	for _, m := range a {
		m.refund(n)
	}
}

// Release gives n bytes back by release, and refunds them. After a failure, which later keeps, a grant stays charged until
// the memory has really gone, or another process would be promised it.
func (a Account) Release(n int, release func() error, later *backlog.Backlog) {
	if release() == nil {
		a.Refund(n)
		return
	}
	var granted Account
	for _, m := range a {
		if m.grant.Load() != nil {
			granted = append(granted, m)
		} else {
			m.refund(n)
		}
	}
	later.Add(func() error {
		err := release()
		if err == nil {
			granted.Refund(n)
		}
		return err
	})
}
