//go:build gpumem_invariants

package lockrank

import (
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/sys/spin"
	"github.com/gpumem/gpumem/internal/sys/thread"
)

// Go gives a goroutine no identity, so one that holds a lock stays on its thread and goes by the thread's.
var held struct {
	sync.Mutex
	byThread map[int][]Rank
}

func acquire(next Rank) {
	runtime.LockOSThread()
	id := thread.ID()
	held.Lock()
	defer held.Unlock()
	for _, earlier := range held.byThread[id] {
		if earlier.rank() >= next.rank() && (!runsUserCode(earlier) || !runsUserCode(next)) {
			runtime.UnlockOSThread()
			panic(fmt.Sprintf("lock order: %T is taken while %T is held", next, earlier))
		}
	}
	if held.byThread == nil {
		held.byThread = map[int][]Rank{}
	}
	held.byThread[id] = append(held.byThread[id], next)
}

// runsUserCode is true of the locks under which a user's release may close or free memory of another allocator. They
// nest as the user's allocators do.
func runsUserCode(r Rank) bool { return r == AllocatorClose{} || r == Release{} }

func release(r Rank) {
	id := thread.ID()
	held.Lock()
	defer held.Unlock()
	at := slices.Index(held.byThread[id], r)
	if at < 0 {
		panic(fmt.Sprintf("lock order: %T is freed by a goroutine that does not hold it", r))
	}
	held.byThread[id] = slices.Delete(held.byThread[id], at, at+1)
	runtime.UnlockOSThread()
}

// Mutex is a sync.Mutex of rank R.
type Mutex[R Rank] struct{ mu sync.Mutex }

// RWMutex is a sync.RWMutex of rank R.
type RWMutex[R Rank] struct{ mu sync.RWMutex }

// Spin is a spin.Mutex of rank R.
type Spin[R Rank] struct{ mu spin.Mutex }

//revive:disable:exported The plain locks document these methods.

func (m *Mutex[R]) Lock()      { acquire(*new(R)); m.mu.Lock() }
func (m *Mutex[R]) Unlock()    { release(*new(R)); m.mu.Unlock() }
func (m *RWMutex[R]) Lock()    { acquire(*new(R)); m.mu.Lock() }
func (m *RWMutex[R]) Unlock()  { release(*new(R)); m.mu.Unlock() }
func (m *RWMutex[R]) RLock()   { acquire(*new(R)); m.mu.RLock() }
func (m *RWMutex[R]) RUnlock() { release(*new(R)); m.mu.RUnlock() }
func (m *Spin[R]) Lock()       { acquire(*new(R)); m.mu.Lock() }
func (m *Spin[R]) Unlock()     { release(*new(R)); m.mu.Unlock() }

func LockInner(m *Spin[Shard])   { acquire(InnerShard{}); m.mu.Lock() }
func UnlockInner(m *Spin[Shard]) { release(InnerShard{}); m.mu.Unlock() }

func (m *Spin[R]) TryLock() bool {
	locked := m.mu.TryLock()
	if locked {
		acquire(*new(R))
	}
	return locked
}
