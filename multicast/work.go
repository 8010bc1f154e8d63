package multicast

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
)

// work is one call that queues something on a stream.
type work struct {
	*region
	memory *Memory
	s      *core.Stream
	// captured with no graph is an engine's capture, of which nobody has told us.
	captured bool
	graph    *core.Graph

	refs     [12]core.Ref // enough for a norm
	refCount int
}

// begin checks that a stream can take work on the memory. If it succeeds, the caller ends the work.
func (w *work) begin(m *Memory, stream *gpumem.Stream) (err error) {
	if _, err := m.region(); err != nil {
		return err
	}
	w.memory, w.s = m, (*core.Stream)(stream)
	m.mu.RLock()
	if w.region, err = m.region(); err == nil {
		err = w.enterStream()
	}
	if err != nil {
		w.end()
	}
	return err
}

func (w *work) enterStream() error {
	// Acquire before checking for failure: a concurrent one then either marks this stream, or is seen below.
	_, err := w.acquire(w.owner, core.Write)
	if err == nil {
		w.graph, w.captured, err = w.s.CaptureState()
	}
	if errors.Is(err, driver.ErrDeviceLost) && w.s.Device() == w.dev {
		return w.fail(err) // The others would wait for this rank for ever.
	} else if err != nil {
		return err
	}
	return w.checkHealth(w.s)
}

func (r *region) checkHealth(s *core.Stream) error {
	fault := s.Timeline().Fault() // This runs catchUp, which is a probe of the device, so it comes first.
	if err := r.err(); err != nil {
		r.owner.Fail(err) // The group's callback may not have run yet.
		return err
	}
	if fault != nil {
		return fmt.Errorf("the stream has failed, so its data cannot be trusted: %w", fault)
	}
	return nil
}

func (w *work) end() {
	for _, ref := range w.refs[:w.refCount] {
		ref.Release()
	}
	w.memory.mu.RUnlock()
}

// acquire keeps b until the work ends.
func (w *work) acquire(b core.Buffer, access core.Access) (core.Ref, error) {
	ref, err := b.Acquire(w.s, access)
	if err == nil {
		w.refs[w.refCount] = ref
		w.refCount++
	}
	return ref, err
}

// inTurn has queue add the work of a step, in the order of its sequence. c is nil for a signal or a wait.
func (w *work) inTurn(st step, c *call, queue func() error) error {
	st.seq.mu.Lock()
	defer st.seq.mu.Unlock()
	calls := st.seq.ownCall[:0]
	if c != nil {
		calls = append(calls, *c)
	}
	if w.captured {
		return w.capture(st, calls, queue)
	}
	if st.ticks > 0 && st.seq.hasSiblings() && w.anyUntracked() { // Nothing says any more when a wait is safe to queue.
		st.seq.moveToKernels()
	}
	if st.ticks > 0 && !st.seq.byKernel {
		if err := st.seq.followLast(w.s); err != nil {
			return err
		}
		for _, c := range calls {
			if err := w.countCall(c); err != nil {
				return w.fail(err)
			}
		}
		return w.failIf(queue())
	}
	t := turn{region: w.region, steps: append(st.seq.ownStep[:0], st), calls: calls}
	if err := t.begin(w.s, true); err != nil {
		return err
	}
	if err := queue(); err != nil {
		return t.abandon(err)
	}
	t.announce()
	return t.finish(w.s)
}

func (w *work) launch(k kernels.Call) error { return launch(w.s, k) }

// launch does nothing for a call with no kernel.
func launch(s *core.Stream, k kernels.Call) error {
	if k.Kernel == nil {
		return nil
	}
	return ops.LaunchBuiltin(s, k.Kernel, k.Shape, k.Args()...)
}

// faultIfFailed follows a wait that a failure would release quietly.
func (w *work) faultIfFailed() error {
	switch {
	case !w.deviceFault:
		return nil
	case w.shared == nil:
		return w.launch(w.kernels.TrapIfSet(w.alarm()))
	}
	return w.launch(w.kernels.TrapIfSet(w.deviceWord(w.shared.statusOffset(failedStatus))))
}
