// Package shm is host memory that processes share by descriptor, and counters in it that they wait on.
package shm

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	spin = 50 * time.Microsecond
	// nap bounds a sleep, because a GPU or another program stores without waking anybody.
	nap = time.Millisecond
)

// Counter is a 32-bit word in shared memory. It wraps, so values compare only within 2^31 of each other.
type Counter struct{ word atomic.Uint32 }

// CounterAt views a mapped address that is a multiple of 4.
func CounterAt(addr uintptr) *Counter { return *(**Counter)(unsafe.Pointer(&addr)) }

// Reached is the cyclic value >= target.
func Reached(value, target uint32) bool { return int32(value-target) >= 0 }

// Load reads the counter.
func (c *Counter) Load() uint32 { return c.word.Load() }

// Store sets the counter and wakes its waiters.
func (c *Counter) Store(value uint32) {
	c.word.Store(value)
	c.wake()
}

// Raise lets waits for value, and for the values before it, pass. A counter that is far ahead is set back, because to
// an earlier wait it may have wrapped.
func (c *Counter) Raise(value uint32) {
	const farAhead = 1 << 30
	if c.Load()-value >= farAhead {
		c.Store(value)
	}
}

// Await blocks until the counter reaches target, or abandon returns true. Any goroutine may call abandon.
func (c *Counter) Await(target uint32, abandon func() bool) (reached bool) {
	for start := time.Now(); ; {
		seen := c.Load()
		switch {
		case Reached(seen, target):
			return true
		case abandon():
			return false
		case time.Since(start) < spin:
			runtime.Gosched()
		case time.Since(start) < longestPause:
			c.sleep(seen, nap)
		default:
			(&longWait{c, start, func() bool { return Reached(c.Load(), target) || abandon() }}).await()
		}
	}
}
