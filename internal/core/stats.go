package core

import "github.com/gpumem/gpumem/internal/driver"

// Usage is an account of memory. The root package documents the fields.
type Usage struct {
	InUse, Reserved, PeakReserved             int
	Allocs, Frees, Failures, Waits, PageMoves int64
	FailuresAt                                [BoundCount]int64
	Breakdown                                 Breakdown // only in Stats
}

func (u *Usage) addCounts(other Usage) {
	u.InUse += other.InUse
	u.Allocs += other.Allocs
	u.Frees += other.Frees
	u.Failures += other.Failures
	for bound, count := range other.FailuresAt {
		u.FailuresAt[bound] += count
	}
	u.Waits += other.Waits
	u.PageMoves += other.PageMoves
}

// AllocatorStats describes one allocator.
type AllocatorStats struct {
	Usage
	Name      string
	Kind      driver.Kind
	Strategy  Strategy
	Path      string
	Reason    string
	Limit     int
	Asleep    bool
	Unchanged bool
	SleepCopy int

	Budget      *Budget      // may be nil
	LastFailure *OutOfMemory // likewise
}

// Stats describes a device.
type Stats struct {
	Kinds      [driver.KindCount]Usage
	Allocators []AllocatorStats
	Staging    int
}

// usage needs the lock. Graphs use, at each launch, as much as their captures had live at once.
func (sh *shard) usage() Usage {
	u := Usage{InUse: sh.inUse, Allocs: sh.allocs, Frees: sh.frees}
	if sh.graphs != nil {
		u.InUse += sh.graphs.peak - sh.graphs.live
	}
	return u
}

// usage holds each shard's lock only to read its counters, so it never stalls allocation.
func (a *Allocator) usage() Usage {
	a.mu.Lock()
	u, shards := a.dropped, a.shards
	u.FailuresAt, u.Waits = a.failures, a.waits
	a.mu.Unlock()
	for _, count := range u.FailuresAt {
		u.Failures += count
	}
	for _, sh := range shards {
		sh.Mu.Lock()
		u.addCounts(sh.usage())
		sh.Mu.Unlock()
	}
	u.Reserved, u.PeakReserved = a.meter.Used(), a.meter.Peak()
	if pages, ok := a.strategy.(pager); ok {
		u.PageMoves = pages.PageMoves()
	}
	return u
}

// Stats works on a closed allocator too.
func (a *Allocator) Stats() AllocatorStats {
	if a == nil || a.dev == nil {
		return AllocatorStats{}
	}
	usage := a.usage()
	usage.Breakdown = a.breakdown(usage.Reserved)
	return AllocatorStats{
		Usage: usage, Name: a.cfg.Name, Kind: a.cfg.Kind, Strategy: a.cfg.Strategy, Path: a.path, Reason: a.reason,
		Limit: a.meter.Limit(), Asleep: a.asleep.Load(), Unchanged: a.Unchanged(), SleepCopy: int(a.sleep.copySize.Load()),
		Budget: a.cfg.Budget, LastFailure: a.lastFailure.Load(),
	}
}

// Stats counts closed allocators in the kinds' totals.
func (d *Device) Stats() (stats Stats) {
	if d == nil || d.drv == nil {
		return stats
	}
	// Both are read under one lock, so that an allocator that is closing is counted once.
	d.mu.Lock()
	stats.Kinds = d.closedUsage
	allocators := append([]*Allocator(nil), d.allocators...)
	d.mu.Unlock()
	for _, a := range allocators {
		if a != nil && a.role != roleInternal {
			one := a.Stats()
			stats.Allocators = append(stats.Allocators, one)
			stats.Kinds[one.Kind].addCounts(one.Usage)
			stats.Kinds[one.Kind].Breakdown.add(one.Breakdown)
		}
	}
	for kind := range stats.Kinds {
		stats.Kinds[kind].Reserved, stats.Kinds[kind].PeakReserved = d.reserved[kind].Used(), d.reserved[kind].Peak()
		stats.Kinds[kind].Breakdown.settle(stats.Kinds[kind].Reserved)
	}
	stats.Staging = d.ops.StagingBytes()
	return stats
}

// Reserved is the bytes that the allocator has taken from the system.
func (a *Allocator) Reserved() int { return a.meter.Used() }

// Reserved takes no lock, so an observer may call it.
func (d *Device) Reserved(kind driver.Kind) int { return d.reserved[kind].Used() }
