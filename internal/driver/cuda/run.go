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
	signals waiter[*lane]
	serving sync.WaitGroup
	// returned shows Go's race detector the order that the GPU keeps between a function and what follows it.
	returned atomic.Uint64

	mu    sync.Mutex       // never held across a driver call
	lanes map[uint64]*lane // by stream ID, which unlike a handle is never reused
	idle  []*signal
	slabs []uintptr
}

// lane is a stream's functions. It lasts until the stream has passed the last of them, even if that is destroyed.
type lane struct {
	stream  uint64
	signal  *signal
	pending atomic.Int64 // calls of Run that have neither failed nor had their function return; rises under runner.mu
	queue   []func()     // guarded by runner.mu

	submit sync.Mutex // keeps queue in the stream's order
	last   uint32     // the number of the newest function in the stream
}

// Run implements driver.Work.
func (d *Device) Run(s driver.Stream, fn func()) error {
	var stream uint64
	err := d.outsideCapture(s, func(c cu.Caller) cu.Status {
		id := ffi.New[uint64](c.Frame)
		status := c.StreamGetId(uintptr(s), id)
		stream = *id
		return status
	})
	if err != nil {
		return fmt.Errorf("queue a function: %w", err)
	}
	for {
		if l := d.runs.enter(stream); l != nil {
			return d.runs.enqueue(l, s, fn)
		}
		if err := d.runs.addSlab(); err != nil {
			return fmt.Errorf("queue a function: %w", err)
		}
	}
}

func (r *runner) init(d *Device) {
	r.d, r.lanes = d, map[uint64]*lane{}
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

// enter counts one more function on the stream's lane. It returns nil if a new lane finds no signal.
func (r *runner) enter(stream uint64) *lane {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.lanes[stream]
	if l == nil {
		if len(r.idle) == 0 {
			return nil
		}
		signal := r.idle[len(r.idle)-1]
		r.idle = r.idle[:len(r.idle)-1]
		l = &lane{stream: stream, signal: signal, last: signal.released.Load()}
		r.lanes[stream] = l
		defer r.serving.Go(func() { r.serve(l) })
	}
	l.pending.Add(1)
	return l
}

func (r *runner) enqueue(l *lane, s driver.Stream, fn func()) error {
	l.submit.Lock()
	defer l.submit.Unlock()
	// The stream may reach the function before the driver returns.
	r.mu.Lock()
	l.queue = append(l.queue, fn)
	r.mu.Unlock()
	// One call, so that a failure leaves nothing in the stream.
	err := r.d.submit(func(c cu.Caller) cu.Status {
		ops := ffi.Put(c.Frame, l.signal.turn(l.last+1))
		return c.StreamBatchMemOp(uintptr(s), uint32(len(ops)), &ops[0], 0)
	})
	if err != nil {
		r.mu.Lock()
		l.queue = l.queue[:max(0, len(l.queue)-1)]
		r.mu.Unlock()
		l.pending.Add(-1)
		return fmt.Errorf("queue a function: %w", err)
	}
	l.last++
	return nil
}

func (l *lane) reached() bool { return l.signal.reached.Load() != l.signal.released.Load() }

func (l *lane) drained() bool {
	return l.pending.Load() == 0 && l.signal.passed.Load() == l.signal.released.Load()
}

func (r *runner) probe(l *lane, tries int) (bool, error) {
	for range tries {
		if l.reached() || l.drained() {
			return true, r.d.latch.Err()
		}
	}
	return false, r.d.latch.Err()
}

func (r *runner) serve(l *lane) {
	for r.signals.wait(context.Background(), l) == nil {
		if fn := r.next(l); fn != nil {
			r.call(l, fn)
		} else if r.retire(l) {
			return
		}
	}
	// The device is lost. Should the stream still be running, it must not wait for functions that never will.
	const allQueued = 1 << 30
	l.signal.released.Add(allQueued)
}

// next takes the function that the stream has reached, if there is one.
func (r *runner) next(l *lane) (fn func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l.reached() && len(l.queue) > 0 {
		fn, l.queue[0] = l.queue[0], nil
		l.queue = l.queue[1:]
	}
	return fn
}

func (r *runner) call(l *lane, fn func()) {
	exited := true
	defer func() {
		r.returned.Add(1)
		l.signal.released.Add(1)
		l.pending.Add(-1)
		if exited { // by runtime.Goexit, which takes the lane's goroutine with it
			r.serving.Go(func() { r.serve(l) })
		}
	}()
	r.observe()
	fn()
	exited = false
}

// observe is called on seeing that work has finished.
func (r *runner) observe() { r.returned.Load() }

func (r *runner) retire(l *lane) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !l.drained() {
		return false
	}
	delete(r.lanes, l.stream)
	r.idle = append(r.idle, l.signal)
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
			// Lanes learn of a fault from the latch, and only a driver call trips that.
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
