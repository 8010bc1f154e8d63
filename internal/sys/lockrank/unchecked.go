//go:build !gpumem_invariants

package lockrank

import (
	"sync"

	"github.com/gpumem/gpumem/internal/sys/spin"
)

type (
	// Mutex is a sync.Mutex of rank R.
	Mutex[R Rank] = sync.Mutex
	// RWMutex is a sync.RWMutex of rank R.
	RWMutex[R Rank] = sync.RWMutex
	// Spin is a spin.Mutex of rank R.
	Spin[R Rank] = spin.Mutex
)

// LockInner takes a pool's shared arena's lock while another of its arenas' is held.
func LockInner(m *Spin[Shard]) { m.Lock() }

// UnlockInner ends a LockInner.
func UnlockInner(m *Spin[Shard]) { m.Unlock() }
