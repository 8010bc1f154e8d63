package shm

import (
	"sync/atomic"
	"testing"
	"time"
)

func TestLongWaitsEnd(t *testing.T) {
	eventually := func(what string, waits int, running bool) {
		t.Helper()
		for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(time.Millisecond) {
			poller.mu.Lock()
			holds := len(poller.waits) == waits && poller.running == running
			poller.mu.Unlock()
			if holds {
				return
			} else if time.Now().After(deadline) {
				t.Fatalf("the poller never saw %s", what)
			}
		}
	}
	var counters [3]Counter
	var abandon atomic.Bool
	reached := make(chan bool, len(counters))
	for i := range counters {
		go func() { reached <- counters[i].Await(1, abandon.Load) }()
	}
	eventually("the waits", 3, true)
	counters[0].Store(1)
	eventually("a store", 2, true)
	counters[1].word.Store(1)
	eventually("a store that wakes nobody", 1, true)
	if first, second := <-reached, <-reached; !first || !second {
		t.Error("a wait gave up")
	}
	abandon.Store(true)
	eventually("the last wait given up", 0, false)
	if <-reached {
		t.Error("a wait passed without its store")
	}
}
