package core

import (
	"strings"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// Breakdown says what each reserved byte is doing. The root package documents the fields.
type Breakdown struct {
	InUse, Pending, Graphs, Retired, Rounding, Free int

	claims  [claimCount]int // Retired, by cause
	buffers int64           // that make up InUse
}

func (b *Breakdown) add(other Breakdown) {
	b.InUse += other.InUse
	b.Pending += other.Pending
	b.Graphs += other.Graphs
	b.Retired += other.Retired
	b.Rounding += other.Rounding
	for claim, size := range other.claims {
		b.claims[claim] += size
	}
}

// settle makes the parts add up to reserved. They are read one after another, and sleeping buffers have no memory, so
// they can come to more.
func (b *Breakdown) settle(reserved int) {
	for _, part := range []*int{&b.InUse, &b.Graphs, &b.Rounding, &b.Retired, &b.Pending} {
		*part = min(max(*part, 0), reserved)
		reserved -= *part
	}
	b.Free = reserved
}

// RetiredReason is "" if nothing is retired.
func (b Breakdown) RetiredReason() string {
	if b.Retired == 0 {
		return ""
	}
	var reasons []string
	for claim, size := range b.claims {
		if size > 0 {
			reasons = append(reasons, bytesize.Format(size)+" "+claimReasons[claim])
		}
	}
	return strings.Join(reasons, ", and ")
}

// breakdown reads counters, and walks no blocks.
func (a *Allocator) breakdown(reserved int) Breakdown {
	b := a.strategy.tally()
	for _, sh := range a.allShards() {
		sh.Mu.Lock()
		b.Pending += sh.Pending()
		b.InUse += sh.inUse - sh.graphKept.bytes
		b.buffers += sh.allocs - sh.frees - sh.graphKept.buffers
		b.Graphs += sh.graphKept.bytes
		b.Rounding += sh.rounding
		if sh.graphs != nil {
			b.Graphs += sh.Leased() - sh.graphs.taken
		}
		sh.Mu.Unlock()
	}
	b.settle(reserved)
	return b
}

// count takes +1 when an entry of the shard gets memory, and -1 when it loses that. It needs the lock.
func (sh *shard) count(m *memory, sign int) {
	sh.inUse += sign * m.size
	sh.rounding += sign * (sh.alloc.space(m) - m.size)
	if m.forGraphs {
		sh.graphKept.bytes += sign * m.size
		sh.graphKept.buffers += int64(sign)
	}
	if g := sh.graphs; g != nil && m.temporary != nil {
		g.live += sign * m.size
		g.taken += sign * pool.Round(m.size)
		g.peak = max(g.peak, g.live)
	}
}

// resize changes the size of memory that stays where it is. It needs the lock.
func (sh *shard) resize(m *memory, size int) {
	sh.count(m, -1)
	m.size = size
	sh.count(m, +1)
}

// space is the reserved bytes that m takes.
func (a *Allocator) space(m *memory) int {
	if m.span != nil {
		return a.footprint(m.size)
	}
	if d, ok := a.strategy.(*direct); ok && m.size > 0 && a.role != roleInternal {
		return d.source.Round(m.size)
	}
	return pool.Round(m.size)
}

// countGraphKept notes whether graphs are all that keeps an expanded base. It needs the lock.
func (e *entry) countGraphKept() {
	d, total := e.detail, &e.shard.graphKept
	only := d.graphs > 0 && d.keepers == d.graphs && !e.live && !e.isAnchor() && !d.memory.forGraphs
	switch {
	case only && !d.graphKept:
		total.bytes, total.buffers = total.bytes+d.memory.size, total.buffers+1
	case !only && d.graphKept:
		total.bytes, total.buffers = total.bytes-d.memory.size, total.buffers-1
	}
	d.graphKept = only
}
