package cuda

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// slabSignals is how many streams can have functions queued before more pinned memory is needed.
const slabSignals = 4096

// runner runs Go functions in stream order. CUDA's host functions will not do: they share one thread between
// streams, may not call CUDA and never fire after a fault. Here a stream signals that it has reached a function and
// waits to be released, and the goroutine that serves it makes no driver call, so a blocked one cannot delay it.
type runner struct {
	d       *Device
	signals waiter[*funcQueue]
	serving sync.WaitGroup
	// returned shows Go's race detector the order that the GPU keeps between a function and what follows it.
	returned atomic.Uint64

	mu     sync.Mutex            // never held across a driver call
	queues map[uint64]*funcQueue // by stream ID, which unlike a handle is never reused
	idle   []*signal
	slabs  []uintptr
}

// funcQueue is a stream's queued functions. It lasts until the stream has passed the last of them, even if the stream
// is destroyed first.
type funcQueue struct {
	stream  uint64
	signal  *signal
	pending atomic.Int64 // calls of Run that have neither failed nor had their function return; rises under runner.mu
	funcs   []func()     // guarded by runner.mu

	submit sync.Mutex // keeps funcs in the stream's order
	last   uint32     // the number of the newest function in the stream
}

// Run implements driver.Work.
func (d *Device) Run(s driver.Stream, fn func()) error {
	stream, err := d.StreamID(s)
	if err != nil {
		return fmt.Errorf("queue a function: %w", err)
	}
	for {
		if q := d.runs.enter(stream); q != nil {
			return d.runs.enqueue(q, s, fn)
		}
		if err := d.runs.addSlab(); err != nil {
			return fmt.Errorf("queue a function: %w", err)
		}
	}
}

func (r *runner) init(d *Device) {
	r.d, r.queues = d, map[uint64]*funcQueue{}
	r.signals.init(r.probe)
}

func (r *runner) addSlab() error {
	addr, err := r.d.hostAlloc(slabSignals * signalSize)
	if err != nil {
		return err
	}
	signals := signalsAt(addr, slabSignals)
	clear(signals)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.slabs = append(r.slabs, addr)
	for i := range signals {
		r.idle = append(r.idle, &signals[i])
	}
	return nil
}

// enter counts one more function on the stream's queue. It returns nil if a new queue finds no idle signal.
func (r *runner) enter(stream uint64) *funcQueue {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queues[stream]
	if q == nil {
		if len(r.idle) == 0 {
			return nil
		}
		signal := r.idle[len(r.idle)-1]
		r.idle = r.idle[:len(r.idle)-1]
		q = &funcQueue{stream: stream, signal: signal, last: signal.released.Load()}
		r.queues[stream] = q
		defer r.serving.Go(func() { r.serve(q) })
	}
	q.pending.Add(1)
	return q
}

func (r *runner) enqueue(q *funcQueue, s driver.Stream, fn func()) error {
	q.submit.Lock()
	defer q.submit.Unlock()
	// The stream may reach the function before the driver returns.
	r.mu.Lock()
	q.funcs = append(q.funcs, fn)
	r.mu.Unlock()
	// One call, so that a failure leaves nothing in the stream.
	err := r.d.submit(func(c cu.Caller) cu.Status {
		ops := ffi.Put(c.Frame, q.signal.streamOps(q.last+1))
		return c.StreamBatchMemOp(uintptr(s), uint32(len(ops)), &ops[0], 0)
	})
	if err != nil {
		r.mu.Lock()
		q.funcs = q.funcs[:max(0, len(q.funcs)-1)]
		r.mu.Unlock()
		q.pending.Add(-1)
		return fmt.Errorf("queue a function: %w", err)
	}
	q.last++
	return nil
}

func (q *funcQueue) reached() bool { return q.signal.reached.Load() != q.signal.released.Load() }

func (q *funcQueue) drained() bool {
	return q.pending.Load() == 0 && q.signal.passed.Load() == q.signal.released.Load()
}

func (r *runner) probe(q *funcQueue, tries int) (bool, error) {
	for range tries {
		if q.reached() || q.drained() {
			return true, r.d.latch.Err()
		}
	}
	return false, r.d.latch.Err()
}

func (r *runner) serve(q *funcQueue) {
	for r.signals.wait(context.Background(), q) == nil {
		if fn := r.next(q); fn != nil {
			r.call(q, fn)
		} else if r.removeIfDrained(q) {
			return
		}
	}
	// The device is lost. Should the stream still be running, it must not wait for functions that never will.
	const allQueued = 1 << 30
	q.signal.released.Add(allQueued)
}

// next takes the function that the stream has reached, if there is one.
func (r *runner) next(q *funcQueue) (fn func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if q.reached() && len(q.funcs) > 0 {
		fn, q.funcs[0] = q.funcs[0], nil
		q.funcs = q.funcs[1:]
	}
	return fn
}

func (r *runner) call(q *funcQueue, fn func()) {
	exited := true
	defer func() {
		r.returned.Add(1)
		q.signal.released.Add(1)
		q.pending.Add(-1)
		if exited { // by runtime.Goexit, which takes the queue's goroutine with it
			r.serving.Go(func() { r.serve(q) })
		}
	}()
	r.syncRaceDetector()
	fn()
	exited = false
}

// syncRaceDetector tells Go's race detector that the functions which have returned happened before the caller. Call it
// on seeing that a stream's work has finished.
func (r *runner) syncRaceDetector() { r.returned.Load() }

func (r *runner) removeIfDrained(q *funcQueue) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !q.drained() {
		return false
	}
	delete(r.queues, q.stream)
	r.idle = append(r.idle, q.signal)
	return true
}

func (r *runner) close() error {
	served := make(chan struct{})
	go func() {
		r.serving.Wait()
		close(served)
	}()
	for {
		select {
		case <-served:
			r.signals.close()
			return r.freeSlabs()
		case <-time.After(maxInterval):
			// Queues learn of a fault from the latch, and only a driver call trips that.
			_, _ = r.d.Available()
		}
	}
}

func (r *runner) freeSlabs() (err error) {
	for _, addr := range r.slabs {
		err = errors.Join(err, r.d.freeHost(addr))
	}
	return err
}
