package core

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// ErrCapturing is documented in the root package.
var ErrCapturing = timeline.ErrCapturing

// ErrNeedsCPU refuses work that the CPU would have to do during a capture.
var ErrNeedsCPU = fmt.Errorf("%w, which cannot hold work for the CPU; capture copies of GPU, Pinned or Managed buffers instead", ErrCapturing)

var errMidCall = fmt.Errorf("%w, and another goroutine began or ended that during this call", ErrCapturing)

// beginPatience is how long a capture waits for other goroutines' calls on its stream.
const beginPatience = 100 * time.Millisecond

// callCount keeps each call wholly on one side of a capture's beginning and end. Otherwise a call could note its
// memory for the stream and queue its work into the graph, or the other way round. It is twice the calls under way, plus
// one while Stream.branch is changing.
type callCount struct{ atomic.Int64 }

// beginCall returns the branch, if any, that takes the stream's work until EndCall. Calls may nest.
func (s *Stream) beginCall() (*branch, error) {
	if s.calls.Add(2)&1 != 0 {
		s.EndCall()
		return nil, errMidCall
	}
	return s.branch.Load(), nil
}

// BeginCall returns the graph, if any, that takes the stream's work until EndCall. Calls may nest.
func (s *Stream) BeginCall() (*Graph, error) {
	on, err := s.beginCall()
	if on == nil {
		return nil, err
	}
	return on.graph, nil
}

// EndCall ends a successful BeginCall.
func (s *Stream) EndCall() { s.calls.Add(-2) }

// BeginUncapturedCall is BeginCall for work that a graph cannot hold. what names it.
func (s *Stream) BeginUncapturedCall(what string) error {
	on, err := s.beginCall()
	if on != nil {
		s.EndCall()
		return fmt.Errorf("%w, which cannot hold %s; do that before or after the capture", ErrCapturing, what)
	}
	return err
}

// Capturing makes no driver call, so it misses a foreign capture that nobody has announced.
func (s *Stream) Capturing() bool { return s.branch.Load() != nil }

// CaptureState says where the work of the call under way goes. An engine may capture its stream without a word, and then
// there is no graph. On any other stream that is an error.
func (s *Stream) CaptureState() (g *Graph, captured bool, err error) {
	if on := s.branch.Load(); on != nil {
		return on.graph, true, nil
	}
	if err = s.timeline.RefuseCapture(); s.engines && errors.Is(err, ErrCapturing) {
		return nil, true, nil
	}
	return nil, false, err
}

// NoteKernel says that the call under way has queued a kernel of the user's.
func (s *Stream) NoteKernel() {
	if on := s.branch.Load(); on != nil {
		on.lastKernel.Store(on.ticket())
	} else {
		s.timeline.NoteKernel()
	}
}

// awaitNoCalls waits for a moment with no call under way on the stream, and turns new calls away until allowCalls.
func (s *Stream) awaitNoCalls() error {
	deadline := time.Now().Add(beginPatience)
	for waits := 0; !s.Capturing(); waits++ {
		if s.calls.CompareAndSwap(0, 1) {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%w: another call, such as an Upload or a Download, is still using the stream", ErrBusy)
		}
		spin.BackOff(waits)
	}
	return fmt.Errorf("%w already, and captures do not nest", ErrCapturing)
}

// blockCalls turns new calls away until allowCalls, and waits for those under way. None of them waits for a stream.
func (s *Stream) blockCalls() {
	for waits := 0; s.calls.Or(1)&1 != 0; waits++ {
		spin.BackOff(waits) // A second capture is about to find out that it cannot begin.
	}
	for waits := 0; s.calls.Load() != 1; waits++ {
		spin.BackOff(waits)
	}
}

func (s *Stream) allowCalls() { s.calls.Add(-1) }
