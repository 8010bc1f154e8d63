// Package spin has the lock of the allocator's fast path.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

// Mutex is a lock for sections that are short and never block. Its Unlock is a plain store where sync.Mutex's is a
// locked instruction, which costs a sixth of a warm Alloc or Free. The price is that waiters poll.
type Mutex struct {
	held uint32
}

// Lock takes the lock.
func (m *Mutex) Lock() {
	if !atomic.CompareAndSwapUint32(&m.held, 0, 1) {
		m.wait()
	}
}

// TryLock takes the lock if it is free.
func (m *Mutex) TryLock() bool { return atomic.CompareAndSwapUint32(&m.held, 0, 1) }

func (m *Mutex) wait() {
	const looks = 64
	for waits := 0; ; waits++ {
		for range looks {
			if atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1) {
				return
			}
		}
		BackOff(waits)
	}
}

// Unlock frees the lock, from any goroutine.
func (m *Mutex) Unlock() { release(&m.held) }

// BackOff pauses a wait that is nearly always over in microseconds, and has paused so many times already.
func BackOff(waits int) {
	if waits < 100 {
		runtime.Gosched()
	} else {
		time.Sleep(100 * time.Microsecond)
	}
}
