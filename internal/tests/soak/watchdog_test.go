package soak

import (
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"time"
)

// watchdog ends the process when a worker makes no progress.
type watchdog struct {
	seed    uint64
	workers sync.Map
	done    chan struct{}
}

func startWatchdog(seed uint64) *watchdog {
	d := &watchdog{seed: seed, done: make(chan struct{})}
	go func() {
		for {
			select {
			case <-d.done:
				return
			case <-time.After(time.Second):
				d.look()
			}
		}
	}()
	return d
}

func (d *watchdog) stop() { close(d.done) }

func (d *watchdog) watch(w *worker) (stop func()) {
	d.workers.Store(w, nil)
	return func() { d.workers.Delete(w) }
}

func (d *watchdog) look() {
	stuck := false
	for key := range d.workers.Range {
		w := key.(*worker)
		w.mu.Lock()
		idle := time.Since(w.since)
		w.mu.Unlock()
		if idle > *patience {
			stuck = true
			fmt.Fprintln(os.Stderr, w.history())
		}
	}
	if stuck {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("-soak.seed %d: a hang", d.seed))
	}
}
