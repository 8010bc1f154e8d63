package quota

import (
	"sync"
	"sync/atomic"
)

// Lender is where a Grant comes from.
type Lender interface {
	// Borrow tries to raise the grant to total bytes. It waits for an answer, briefly, but never for memory.
	Borrow(total int)
	// Refunded says that more of the grant is unused. It must not block.
	Refunded()
}

// Grant is a meter's part of a budget that another process keeps. Charges never pass it, and it never falls below them.
type Grant struct {
	meter  *Meter
	lender Lender

	mu    sync.Mutex // held to charge the meter and to lower bytes; nothing is taken under it
	bytes atomic.Int64

	ceiling, prospect atomic.Int64
}

// NewGrant makes an empty grant, which has no effect on m until Attach.
func NewGrant(m *Meter, lender Lender) *Grant { return &Grant{meter: m, lender: lender} }

// Attach reports false if the meter has a grant already, or more in use than this one.
func (g *Grant) Attach() bool {
	return g.meter.Used() <= g.Bytes() && g.meter.grant.CompareAndSwap(nil, g)
}

// Bytes is what has been granted.
func (g *Grant) Bytes() int { return int(g.bytes.Load()) }

// Raise adds to the grant.
func (g *Grant) Raise(bytes int) { g.bytes.Add(int64(bytes)) }

// Lower gives up what is neither charged nor within the first keep bytes, and returns how much that is.
func (g *Grant) Lower(keep int) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	unused := max(g.Bytes()-max(g.meter.Used(), keep), 0)
	g.bytes.Add(-int64(unused))
	return unused
}

// SetCeiling sets the most that could ever be granted.
func (g *Grant) SetCeiling(bytes int) { g.ceiling.Store(int64(max(bytes, 1))) }

// SetProspect sets how much more the lender is thought to have. It is not asked for more than that.
func (g *Grant) SetProspect(bytes int) { g.prospect.Store(int64(bytes)) }

func (g *Grant) room() int { return g.Bytes() - g.meter.Used() }

// seek asks the lender if the grant lacks room for n bytes, and asking could help.
func (g *Grant) seek(n int) {
	if g.room() < n && g.meter.prospect() >= n {
		g.lender.Borrow(g.meter.Used() + n)
	}
}

func (g *Grant) charge(n int) bool {
	try := func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		return n <= g.room() && g.meter.chargeWithinLimit(int64(n))
	}
	if try() {
		return true
	}
	g.seek(n)
	return try()
}
