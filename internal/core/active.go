package core

import "slices"

// A request that waits for memory asks again and again how much is in use. Most of a server's streams then hold nothing, so
// an allocator lists its active shards: those that may have buffers. Only they have a warm path, and the slow one activates them.

// noteActive comes before an entry gets a piece of the shard's arena.
func (sh *shard) noteActive() {
	if sh.active.Load() || sh == sh.alloc.shared {
		return
	}
	a := sh.alloc
	a.mu.Lock()
	defer a.mu.Unlock()
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	if !sh.active.Load() {
		sh.setActive(true)
		a.active = append(a.active, sh)
	}
}

// setActive needs Allocator.mu and the shard's lock.
func (sh *shard) setActive(active bool) {
	sh.active.Store(active)
	sh.setStream(sh.stream)
}

// awakeInUse is the bytes in use that have memory behind them.
func (a *Allocator) awakeInUse() int {
	if a.asleep.Load() {
		return 0
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.shared.Mu.Lock()
	inUse := a.shared.inUse
	a.shared.Mu.Unlock()
	a.active = slices.DeleteFunc(a.active, func(sh *shard) bool {
		sh.Mu.Lock()
		defer sh.Mu.Unlock()
		inUse += sh.usage().InUse
		if sh.allocs != sh.frees || sh.HasLeases() {
			return false
		}
		sh.setActive(false)
		return true
	})
	return inUse
}
