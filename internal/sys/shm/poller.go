package shm

import (
	"sync"
	"time"
)

// A GPU or another program may store without waking anybody, so counters must be polled. One goroutine does that for
// all the long waits of the process, so that many cost no more than one.

const (
	// The poller pauses for the youngest wait's age over ageShare, from nap to longestPause.
	ageShare     = 100
	longestPause = 10 * time.Millisecond
)

// longWait is a call of Await that has left the polling to the poller.
type longWait struct {
	counter *Counter
	since   time.Time
	over    func() bool
}

var poller struct {
	mu      sync.Mutex // held while a counter is read, since it may be unmapped once its wait has left
	waits   map[*longWait]struct{}
	running bool
}

func (w *longWait) await() {
	poller.mu.Lock()
	if !poller.running {
		poller.waits, poller.running = map[*longWait]struct{}{}, true
		go func() {
			for pause := nap; pause > 0; pause = pollOnce() {
				time.Sleep(pause)
			}
		}()
	}
	poller.waits[w] = struct{}{}
	poller.mu.Unlock()

	for seen := w.counter.Load(); !w.over(); seen = w.counter.Load() {
		w.counter.sleep(seen, time.Minute)
	}

	poller.mu.Lock()
	defer poller.mu.Unlock()
	delete(poller.waits, w)
}

// pollOnce wakes the waits that are over. It returns 0 if there are no waits, and the poller must then end.
func pollOnce() (pause time.Duration) {
	poller.mu.Lock()
	defer poller.mu.Unlock()
	if poller.running = len(poller.waits) > 0; !poller.running {
		return 0
	}
	pause = longestPause
	for w := range poller.waits {
		if w.over() {
			w.counter.wake()
		}
		pause = min(pause, max(time.Since(w.since)/ageShare, nap))
	}
	return pause
}
