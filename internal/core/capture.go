package core

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// ErrCapturing is documented in the root package.
var ErrCapturing = timeline.ErrCapturing

// ErrNeedsCPU refuses work that the CPU would have to do during a capture.
var ErrNeedsCPU = fmt.Errorf("%w, which cannot hold work for the CPU; capture copies of GPU, Pinned or Managed buffers instead", ErrCapturing)

var errMidCall = fmt.Errorf("%w, and another goroutine began or ended that during this call", ErrCapturing)

// lastLegacyStream is the greater of the two handles of CUDA's default stream.
const lastLegacyStream = 1

// beginPatience is how long a capture waits for other goroutines' calls on its stream.
const beginPatience = 100 * time.Millisecond

// captureState keeps each call wholly on one side of a capture's beginning and end. Otherwise a call could note its
// memory for the stream and queue its work into the graph, or the other way round.
type captureState struct {
	calls atomic.Int64          // twice the calls under way, plus one while graph is changing
	graph atomic.Pointer[Graph] // being captured
}

// BeginCall returns the graph, if any, that takes the stream's work until EndCall. Calls may nest.
func (s *Stream) BeginCall() (*Graph, error) {
	if s.capture.calls.Add(2)&1 != 0 {
		s.EndCall()
		return nil, errMidCall
	}
	return s.capture.graph.Load(), nil
}

// EndCall ends a successful BeginCall.
func (s *Stream) EndCall() { s.capture.calls.Add(-2) }

// beginUncapturedCall is beginCall for work that a graph cannot hold. what names it.
func (s *Stream) beginUncapturedCall(what string) error {
	g, err := s.BeginCall()
	if g != nil {
		s.EndCall()
		return fmt.Errorf("%w, which cannot hold %s; do that before or after the capture", ErrCapturing, what)
	}
	return err
}

// Capturing makes no driver call, so it misses a foreign capture that nobody has announced.
func (s *Stream) Capturing() bool { return s.capture.graph.Load() != nil }

// Capture records the work that fn queues on s. The capture ends however fn does.
func (s *Stream) Capture(fn func() error) (*Graph, error) {
	if err := s.Enter(); err != nil {
		return nil, err
	}
	defer s.dev.Exit()
	if fn == nil {
		return nil, errors.New("the function is nil")
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	g := &Graph{dev: s.dev}
	if err := s.beginCapture(g); err != nil {
		return nil, err
	}
	if err := g.captureFrom(s, fn); err != nil {
		return nil, err
	}
	return g, nil
}

func (g *Graph) captureFrom(s *Stream, fn func() error) (err error) {
	returned := false
	defer func() {
		s.blockCalls()
		var invalid error
		g.handle, invalid = g.dev.drv.EndCapture(s.handle)
		s.leaveCapture(g)
		if err == nil {
			err = invalid
		}
		if err != nil || !returned {
			g.shut()
		}
	}()
	err = fn()
	returned = true
	return err
}

// BeginForeignCapture has a graph with no work of its own keep what is used on s until EndForeignCapture.
func (s *Stream) BeginForeignCapture() (*Graph, error) {
	if err := s.Enter(); err != nil {
		return nil, err
	}
	defer s.dev.Exit()
	g := &Graph{dev: s.dev, foreign: true}
	if err := s.beginCapture(g); err != nil {
		return nil, err
	}
	return g, nil
}

// EndForeignCapture does nothing the second time.
func (g *Graph) EndForeignCapture() error {
	if g == nil || g.dev == nil {
		return errNoGraph
	}
	g.driverCall.Lock()
	defer g.driverCall.Unlock()
	s := g.source.Load()
	if s == nil {
		return nil
	}
	if err := g.dev.Enter(); err != nil {
		return err
	}
	defer g.dev.Exit()
	switch capturing, err := g.dev.drv.Capturing(s.handle); {
	case capturing:
		return fmt.Errorf("%w still; end the other library's capture first", ErrCapturing)
	case err != nil && !errors.Is(err, driver.ErrDeviceLost):
		return err
	}
	s.blockCalls()
	s.leaveCapture(g)
	return nil
}

func (s *Stream) beginCapture(g *Graph) error {
	if s.handle <= lastLegacyStream {
		return errors.New("CUDA cannot capture its default stream; use another")
	}
	if err := s.awaitNoCalls(); err != nil {
		return err
	}
	defer s.capture.calls.Add(-1)
	if err := s.timeline.Freeze(); err != nil {
		return err
	}
	if !g.foreign {
		if err := s.dev.drv.BeginCapture(s.handle); err != nil {
			s.timeline.Thaw()
			return err
		}
	}
	g.source.Store(s)
	s.dev.addGraph(g)
	s.capture.graph.Store(g)
	return nil
}

// awaitNoCalls waits for a moment with no call under way on the stream, and turns new calls away from then on.
func (s *Stream) awaitNoCalls() error {
	deadline := time.Now().Add(beginPatience)
	for waits := 0; !s.Capturing(); waits++ {
		if s.capture.calls.CompareAndSwap(0, 1) {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%w: another call, such as an Upload or a Download, is still using the stream", ErrBusy)
		}
		spin.BackOff(waits)
	}
	return fmt.Errorf("%w already, and captures do not nest", ErrCapturing)
}

// blockCalls turns new calls away until leaveCapture, and waits for those under way. None of them waits for a stream.
func (s *Stream) blockCalls() {
	for waits := 0; s.capture.calls.Or(1)&1 != 0; waits++ {
		spin.BackOff(waits) // A second capture is about to find out that it cannot begin.
	}
	for waits := 0; s.capture.calls.Load() != 1; waits++ {
		spin.BackOff(waits)
	}
}

func (s *Stream) leaveCapture(g *Graph) {
	s.timeline.Thaw()
	s.capture.graph.Store(nil)
	g.source.Store(nil)
	s.capture.calls.Add(-1)
}
