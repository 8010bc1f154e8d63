package cuda

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// burst is how many probes a spinning goroutine makes at a time: for an event, some 30 microseconds' worth.
	burst = 100
	// spinFor is long enough that the poller's delay is a few percent of any wait that outlasts it.
	spinFor = 4 * time.Millisecond

	// The poller probes at intervals of a wait's age over ageShare, within these bounds.
	ageShare    = 32
	minInterval = 20 * time.Microsecond
	maxInterval = 10 * time.Millisecond

	// Go's timers can be a millisecond late, so shorter sleeps use nanosleep, which a new wait cannot interrupt.
	minTimer     = 2 * time.Millisecond
	maxNanosleep = 100 * time.Microsecond
)

// waiter waits for conditions that can only be polled. A goroutine probes for one burst; then, if few others are
// spinning, for some milliseconds more; then it parks and leaves the probing to one poller.
type waiter[K comparable] struct {
	// probe tests a condition up to the given number of times.
	probe func(key K, tries int) (bool, error)

	// bursts bounds the threads that a blocked probe can hold; spins leaves processors for other work.
	bursts, spins quota

	mu      sync.Mutex
	watches map[K]*watch[K]
	polling bool
	poller  sync.WaitGroup
	changed chan struct{}
}

// watch is a condition that goroutines are parked on.
type watch[K comparable] struct {
	key    K
	since  time.Time
	probed time.Time // the poller's alone
	ended  chan struct{}

	// mu is held across each probe, so nobody joins a watch whose answer predates them, or leaves during a probe.
	// It is taken before waiter.mu.
	mu     sync.Mutex
	parked int
	over   bool
	err    error
}

// quota admits a limited number of goroutines and turns the rest away.
type quota struct {
	left atomic.Int32
}

func (q *quota) take() bool {
	for n := q.left.Load(); n > 0; n = q.left.Load() {
		if q.left.CompareAndSwap(n, n-1) {
			return true
		}
	}
	return false
}

func (q *quota) give() { q.left.Add(1) }

func (w *waiter[K]) init(probe func(K, int) (bool, error)) {
	processors := int32(runtime.GOMAXPROCS(0))
	w.bursts.left.Store(2 * processors)
	w.spins.left.Store(max(1, processors/2))
	w.probe, w.watches, w.changed = probe, map[K]*watch[K]{}, make(chan struct{}, 1)
}

// wait returns when the condition holds, its probe fails or ctx ends.
func (w *waiter[K]) wait(ctx context.Context, key K) error {
	if w.bursts.take() {
		done, err := w.probe(key, burst)
		w.bursts.give()
		if done || err != nil {
			return err
		}
	}
	since := time.Now()
	if done, err := w.spin(ctx, key, since); done || err != nil {
		return err
	}
	watch := w.join(key, since)
	select {
	case <-watch.ended:
		return watch.err
	case <-ctx.Done():
		w.leave(watch)
		return ctx.Err()
	}
}

func (w *waiter[K]) spin(ctx context.Context, key K, since time.Time) (done bool, err error) {
	if !w.spins.take() {
		return false, nil
	}
	defer w.spins.give()
	for !done && err == nil && time.Since(since) < spinFor {
		if err = ctx.Err(); err == nil {
			runtime.Gosched()
			done, err = w.probe(key, burst)
		}
	}
	return done, err
}

func (w *waiter[K]) join(key K, since time.Time) *watch[K] {
	for {
		watch := w.watchOf(key, since)
		watch.mu.Lock()
		over := watch.over
		watch.parked++
		watch.mu.Unlock()
		if !over {
			return watch
		}
	}
}

func (w *waiter[K]) watchOf(key K, since time.Time) *watch[K] {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[key] == nil {
		w.watches[key] = &watch[K]{key: key, since: since, ended: make(chan struct{})}
		w.wakePoller()
	}
	if !w.polling {
		w.polling = true
		w.poller.Go(w.poll)
	}
	return w.watches[key]
}

func (w *waiter[K]) leave(watch *watch[K]) {
	watch.mu.Lock()
	defer watch.mu.Unlock()
	if watch.parked--; watch.parked == 0 && !watch.over {
		w.end(watch, nil)
	}
}

// end is called with watch.mu held.
func (w *waiter[K]) end(watch *watch[K], err error) {
	w.mu.Lock()
	delete(w.watches, watch.key)
	if len(w.watches) == 0 {
		w.wakePoller()
	}
	w.mu.Unlock()
	watch.over, watch.err = true, err
	close(watch.ended)
}

func (w *waiter[K]) wakePoller() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// poll runs for as long as there are watches.
func (w *waiter[K]) poll() {
	var watches []*watch[K]
	for {
		if watches = w.list(watches[:0]); len(watches) == 0 {
			return
		}
		now := time.Now()
		pause := maxInterval
		for _, watch := range watches {
			pause = min(pause, w.visit(watch, now))
		}
		w.sleep(pause)
	}
}

// list appends the watches, and marks the poller as stopped if there are none.
func (w *waiter[K]) list(watches []*watch[K]) []*watch[K] {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, watch := range w.watches {
		watches = append(watches, watch)
	}
	w.polling = len(watches) > 0
	return watches
}

// visit probes a watch that is due, and returns how long it can be left alone.
func (w *waiter[K]) visit(watch *watch[K], now time.Time) time.Duration {
	interval := max(minInterval, min(now.Sub(watch.since)/ageShare, maxInterval))
	// Probing a little early gathers many watches into few rounds.
	if rested := now.Sub(watch.probed); rested < interval*3/4 {
		return interval - rested
	}
	watch.probed = now
	watch.mu.Lock()
	defer watch.mu.Unlock()
	if !watch.over {
		if done, err := w.probe(watch.key, 1); done || err != nil {
			w.end(watch, err)
		}
	}
	return interval
}

func (w *waiter[K]) sleep(pause time.Duration) {
	if pause >= minTimer {
		select {
		case <-w.changed:
		case <-time.After(pause):
		}
		return
	}
	// nanosleep keeps this processor, so the goroutines that were just woken go first.
	runtime.Gosched()
	for start := time.Now(); time.Since(start) < pause; {
		select {
		case <-w.changed:
			return
		default:
			nanosleep(min(pause, maxNanosleep))
		}
	}
}

// close waits for the poller, which ends once nobody waits.
func (w *waiter[K]) close() { w.poller.Wait() }
