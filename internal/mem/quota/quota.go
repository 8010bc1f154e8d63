// Package quota counts reserved bytes against limits.
package quota

import (
	"math"
	"sync/atomic"
)

// Meter counts bytes against one limit. The zero value has no limit.
type Meter struct {
	limit, used, peak atomic.Int64
}

// Limit is 0 when there is none.
func (m *Meter) Limit() int { return int(m.limit.Load()) }

// SetLimit may leave more in use than it allows; charges fail until enough has been refunded.
func (m *Meter) SetLimit(limit int) { m.limit.Store(int64(limit)) }

// Used is the bytes charged.
func (m *Meter) Used() int { return int(m.used.Load()) }

// Peak is the most bytes that were ever confirmed.
func (m *Meter) Peak() int { return int(m.peak.Load()) }

// Room is how much more can be charged. It is negative above a lowered limit.
func (m *Meter) Room() int {
	if limit := m.Limit(); limit > 0 {
		return limit - m.Used()
	}
	return math.MaxInt / 2
}

func (m *Meter) charge(n int64) bool {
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

// Limited reports whether any meter has a limit.
func (a Account) Limited() bool { return a.Limit() < math.MaxInt }

// Room is the least room of any meter.
func (a Account) Room() int {
	room := math.MaxInt
	for _, m := range a {
		room = min(room, m.Room())
	}
	return room
}

// Charge adds n bytes to every meter, or to none if one lacks the room. It comes before the memory is taken, so
// that no limit is passed even for a moment.
func (a Account) Charge(n int) bool {
	for i, m := range a {
		if !m.charge(int64(n)) {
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
		m.used.Add(-int64(n))
	}
}
