package core

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/gpumem/gpumem/internal/driver"
)

// lastLegacyStream is the greater of the two handles of CUDA's default stream.
const lastLegacyStream = 1

// Capture records the work that fn queues on s. The capture ends however fn does.
func (s *Stream) Capture(fn func() error) (*Graph, error) { return s.capture(nil, fn) }

func (s *Stream) capture(pool *GraphPool, fn func() error) (*Graph, error) {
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
	if err := g.beginCapture(s, pool); err != nil {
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
		g.driverCall.Lock()
		g.endCapture(func() {
			if err != nil || !returned {
				g.dev.drv.AbandonCapture(s.handle)
			} else {
				err = g.instantiate(s)
			}
		})
		g.driverCall.Unlock()
		if err != nil || !returned {
			g.shut()
		}
	}()
	err = fn()
	returned = true
	return err
}

// instantiate ends the driver's capture. CUDA crashes if any of the graph's memory is unmapped then, so refs keep a Sleep
// or a Close waiting.
func (g *Graph) instantiate(s *Stream) error {
	acquired, err := g.refAll(func(*entry) {})
	defer func() {
		for _, base := range acquired {
			Ref{base: base}.Release()
		}
	}()
	if err != nil {
		g.dev.drv.AbandonCapture(s.handle)
		return err
	}
	g.handle, err = g.dev.drv.EndCapture(s.handle)
	return err
}

// BeginForeignCapture has a graph with no work of its own keep what is used on s until EndForeignCapture.
func (s *Stream) BeginForeignCapture() (*Graph, error) { return s.beginForeignCapture(nil) }

func (s *Stream) beginForeignCapture(pool *GraphPool) (*Graph, error) {
	if err := s.Enter(); err != nil {
		return nil, err
	}
	defer s.dev.Exit()
	g := &Graph{dev: s.dev, foreign: true}
	if err := g.beginCapture(s, pool); err != nil {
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
	g.endCapture(func() {})
	return nil
}

// beginCapture takes nil for a graph that shares its memory with no other.
func (g *Graph) beginCapture(s *Stream, pool *GraphPool) (err error) {
	if g.pool = pool; pool == nil {
		g.pool = &GraphPool{dev: g.dev}
	}
	if err := g.pool.beginCapture(s, g.foreign); err != nil {
		return err
	}
	err = g.addBranch(s, func(*branch) error {
		if !g.foreign {
			if err := s.dev.drv.BeginCapture(s.handle); err != nil {
				return err
			}
		}
		g.source.Store(s)
		s.dev.addGraph(g)
		return nil
	})
	if err != nil {
		g.pool.endCapture(nil)
	}
	return err
}

// addBranch has the graph take a stream's work, once begin has made the driver do so too.
func (g *Graph) addBranch(s *Stream, begin func(*branch) error) error {
	if s.handle <= lastLegacyStream {
		return errors.New("CUDA cannot capture its default stream; use another")
	}
	if err := s.awaitNoCalls(); err != nil {
		return err
	}
	defer s.allowCalls()
	if err := s.timeline.Freeze(); err != nil {
		return err
	}
	b := &branch{graph: g, stream: s, index: len(g.branches)}
	if err := begin(b); err != nil {
		s.timeline.Thaw()
		return err
	}
	g.mu.Lock()
	g.branches = append(g.branches, b)
	g.mu.Unlock()
	s.branch.Store(b)
	return nil
}

// endCapture calls end while no call is under way on any branch. The caller holds driverCall.
func (g *Graph) endCapture(end func()) {
	for _, b := range g.branches {
		b.stream.blockCalls()
	}
	end()
	var ran []*Stream
	if g.foreign {
		for _, b := range g.branches {
			ran = append(ran, b.stream)
		}
	}
	branches := g.settleTemporaries()
	g.pool.endCapture(ran)
	for _, b := range branches {
		b.stream.timeline.Thaw()
		b.stream.branch.Store(nil)
		b.stream.allowCalls()
	}
	g.source.Store(nil)
}
