package core

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

var (
	errNoGraph     = errors.New("the graph is nil; get one from Stream.Capture or Stream.BeginForeignCapture")
	errGraphClosed = fmt.Errorf("the graph is %w", ErrClosed)
)

// Graph is recorded work, and a keeper of the memory and the modules that it uses.
type Graph struct {
	dev        *Device
	foreign    bool                               // another library has the work
	handle     driver.Graph                       // 0 if there is none
	source     atomic.Pointer[Stream]             // until the capture ends
	driverCall lockrank.Mutex[lockrank.GraphCall] // held across the driver's calls about the graph
	races      streamrace.Graph
	pool       *GraphPool

	mu           lockrank.Mutex[lockrank.Graph]
	kept         []*entry // bases; a launch reads its own copy of the slice, so elements are never overwritten
	isKept       map[*entry]bool
	residents    []Resident
	participants []participation
	branches     []*branch    // until the capture ends; written under driverCall too, once it has begun
	temporaries  []*temporary // until the capture ends
	broken       error        // an allocator has closed under the graph
	users        int          // launches under way; the last one out of a closed graph releases it
	closed       bool
}

// Launch queues the graph's work. For a foreign graph it does all but that.
func (g *Graph) Launch(s *Stream) error {
	if g == nil || g.dev == nil {
		return errNoGraph
	}
	if err := s.Enter(); err != nil {
		return err
	}
	defer s.dev.Exit()
	switch {
	case g.dev != s.dev:
		return OtherDeviceError("graph", g.dev, s.dev)
	case g.source.Load() != nil:
		return fmt.Errorf("%w still; call End first", ErrCapturing)
	}
	if err := s.BeginUncapturedCall("a launch of another"); err != nil {
		return err
	}
	defer s.EndCall()
	if err := g.enter(); err != nil {
		return err
	}
	defer g.exit()
	far := reachCall
	if g.foreign {
		far = reachFree // The library has yet to launch it.
	}
	return g.pool.order.inTurn(s, far, func() error { return g.launch(s) })
}

func (g *Graph) launch(s *Stream) error {
	acquired, ready, err := g.acquireAll(s)
	defer func() {
		for _, base := range acquired {
			g.releaseAfterLaunch(base, s)
		}
	}()
	if err != nil {
		return err
	}
	if err := s.timeline.Follow(ready); err != nil {
		return err
	}
	g.noteLaunch(s, acquired)
	return g.withParticipants(s, func() error {
		if g.foreign {
			return nil
		}
		g.driverCall.Lock()
		defer g.driverCall.Unlock()
		defer s.timeline.NoteKernel()
		return s.timeline.QueueUncaptured(func(handle driver.Stream) error { return g.dev.drv.LaunchGraph(g.handle, handle) })
	})
}

func (g *Graph) enter() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return errGraphClosed
	}
	g.users++
	return nil
}

func (g *Graph) exit() {
	g.mu.Lock()
	g.users--
	last := g.closed && g.users == 0
	g.mu.Unlock()
	if last {
		g.release()
	}
}

// Close does not wait. What the graph keeps is released in the order of the streams that launched it.
func (g *Graph) Close() error {
	if g == nil || g.dev.Enter() != nil {
		return nil //nolint:nilerr // A closed device has closed its graphs.
	}
	defer g.dev.Exit()
	if g.source.Load() != nil {
		if err := g.EndForeignCapture(); err != nil {
			return err
		}
	}
	g.shut()
	return nil
}

func (g *Graph) shut() {
	g.mu.Lock()
	last := !g.closed && g.users == 0
	g.closed = true
	g.mu.Unlock()
	if last {
		g.release()
	}
}

func (g *Graph) release() {
	d := g.dev
	if g.handle != 0 {
		d.releases.Do(func() error { return d.drv.DestroyGraph(g.handle) })
	}
	g.mu.Lock()
	kept, residents, participants := g.kept, g.residents, g.participants
	g.kept, g.isKept, g.residents, g.participants = nil, nil, nil, nil
	g.mu.Unlock()
	for _, p := range participants {
		p.GraphClosed()
	}
	for _, base := range kept {
		base.unkeep()
	}
	for _, m := range residents {
		m.Release()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.graphs, g)
}

func (d *Device) addGraph(g *Graph) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.graphs[g] = struct{}{}
}

// refuseIfCapturing keeps a Close inside a capture from waiting for itself.
func (d *Device) refuseIfCapturing() error {
	for _, g := range keys(&d.mu, &d.graphs) {
		if g.source.Load() != nil {
			return fmt.Errorf("%w: a stream is capturing a graph; end the capture first", ErrBusy)
		}
	}
	return nil
}

// closeGraphs is for a device whose gate is empty.
func (d *Device) closeGraphs() {
	for _, g := range keys(&d.mu, &d.graphs) {
		g.driverCall.Lock()
		if g.source.Load() != nil { // A foreign capture raced with Close.
			g.endCapture(func() {})
		}
		g.driverCall.Unlock()
		g.shut()
	}
}
