package quota

import (
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Signal tells waiters that memory may have come free. With no waiter, Notify is one load of a line that nobody
// writes.
type Signal struct {
	armed atomic.Bool

	mu      lockrank.Mutex[lockrank.Signal]
	waiters []chan<- struct{}
}

// Notify wakes every waiter.
func (s *Signal) Notify() {
	if s.armed.Load() {
		s.wake()
	}
}

func (s *Signal) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, waiter := range s.waiters {
		select {
		case waiter <- struct{}{}:
		default:
		}
	}
}

// Watch sends to wake, which has room for one value, at each Notify until stop is called. To miss nothing, watch
// first and look at the memory afterwards.
func (s *Signal) Watch(wake chan<- struct{}) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiters = append(s.waiters, wake)
	s.armed.Store(true)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		i := slices.Index(s.waiters, wake)
		s.waiters = slices.Delete(s.waiters, i, i+1)
		s.armed.Store(len(s.waiters) > 0)
	}
}
