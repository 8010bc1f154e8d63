package core

import (
	"slices"
)

// An orphan is the shard of a stream that has closed, or of graphs that have. Its free memory has gone back to the pool,
// and it stays for the sake of its buffers. A new stream takes it over.

const (
	// keptOrphans is how many idle ones stay, so that a stream for each request makes no garbage.
	keptOrphans = 8
	// keptEntries is how many unused entries a shard keeps through a Trim.
	keptEntries = 256
)

func (a *Allocator) adoptOrphan() *shard {
	a.mu.Lock()
	defer a.mu.Unlock()
	last := len(a.orphans) - 1
	if last < 0 {
		return nil
	}
	sh := a.orphans[last]
	a.orphans = slices.Delete(a.orphans, last, last+1)
	return sh
}

// leaveStream is called as the shard's stream closes.
func (sh *shard) leaveStream() {
	sh.Mu.Lock()
	sh.setStream(nil)
	sh.Mu.Unlock()
	sh.alloc.cacher().Detach(&sh.Arena)
	sh.alloc.addOrphan(sh)
}

// cacher is for an allocator that has more shards than the shared one.
func (a *Allocator) cacher() streamCacher { return a.strategy.(streamCacher) }

func (a *Allocator) addOrphan(sh *shard) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// A pass goes through all shards, so it waits until that is in proportion.
	if a.orphans = append(a.orphans, sh); len(a.orphans) > 2*a.orphansLeft+keptOrphans+len(a.shards)/8 {
		a.dropIdleOrphans(keptOrphans)
	}
}

// dropIdleOrphans needs a.mu.
func (a *Allocator) dropIdleOrphans(keep int) {
	dropped := map[*shard]bool{}
	for _, sh := range a.orphans[:max(len(a.orphans)-keep, 0)] {
		sh.Mu.Lock()
		if len(sh.unused) == len(sh.entries) && !sh.HasLeases() {
			dropped[sh] = true
			a.dropped.addCounts(sh.usage())
		}
		sh.Mu.Unlock()
	}
	isDropped := func(sh *shard) bool { return dropped[sh] }
	// Copies, since others are ranging over the old list, and so that the room goes too.
	a.shards = slices.Clone(slices.DeleteFunc(slices.Clone(a.shards), isDropped))
	a.orphans = slices.Clone(slices.DeleteFunc(a.orphans, isDropped))
	a.active = slices.Clone(slices.DeleteFunc(a.active, isDropped))
	a.orphansLeft = len(a.orphans)
}

// trimRecords lets go of the Go memory and the events that earlier load has left behind.
func (a *Allocator) trimRecords() {
	a.mu.Lock()
	a.dropIdleOrphans(0)
	a.mu.Unlock()
	for _, sh := range a.allShards() {
		sh.Mu.Lock()
		sh.dropUnusedEntries()
		sh.Compact()
		sh.Mu.Unlock()
	}
	a.dev.trimRecords()
}

// dropUnusedEntries needs the lock. A stale handle keeps its entry alive, and goes on being refused.
func (sh *shard) dropUnusedEntries() {
	if len(sh.unused) <= keptEntries {
		return
	}
	unused := make(map[*entry]bool, len(sh.unused))
	for _, e := range sh.unused {
		unused[e] = true
	}
	sh.entries = slices.Clone(slices.DeleteFunc(sh.entries, func(e *entry) bool { return unused[e] }))
	sh.unused = make([]*entry, 0, len(sh.entries))
}
