package timeline

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// maxUnended is how many engines' streams may have closed with no last fence before the device is drained for them.
// Until then the memory that they freed serves nobody.
const maxUnended = 64

// engines is what a device knows of all its engines' streams.
type engines struct {
	mu        lockrank.RWMutex[lockrank.Engines] // read-held across calls that name such a stream unasked
	streams   map[*Timeline]struct{}
	unended   int // of those, the sealed ones
	captures  int // ours and the engines'
	announced int // the engines' alone
	drain     *drain

	beginning sync.RWMutex // see DelayCaptures
}

// drain is one wait for all the work on the device. It has a goroutine of its own, since it cannot be cancelled.
type drain struct {
	done chan struct{}
	err  error
}

// BeginCaptures says that an engine may capture on any of its streams until the matching EndCaptures.
func (e *Events) BeginCaptures() {
	e.engines.beginning.Lock()
	defer e.engines.beginning.Unlock()
	e.engines.mu.RLock()
	streams := slices.Collect(maps.Keys(e.engines.streams))
	e.engines.mu.RUnlock()
	for _, t := range streams {
		t.BeforeStall() // What has been freed so far can then be reused during the capture.
	}
	e.engines.beginCapture(true)
}

// DelayCaptures makes BeginCaptures wait until end is called. It comes before a Drain that further waits for streams follow,
// since a capture that began in between would hold those up until it ended. Calls must not nest.
func (e *Events) DelayCaptures() (end func()) {
	e.engines.beginning.RLock()
	return e.engines.beginning.RUnlock
}

// EndCaptures ends one BeginCaptures.
func (e *Events) EndCaptures() { e.engines.endCapture(true) }

// EngineCapturing reports whether an engine is between BeginCaptures and EndCaptures.
func (e *Events) EngineCapturing() bool {
	e.engines.mu.RLock()
	defer e.engines.mu.RUnlock()
	return e.engines.announced > 0
}

// HasEngines reports whether any engine's stream may have work.
func (e *Events) HasEngines() bool {
	e.engines.mu.RLock()
	defer e.engines.mu.RUnlock()
	return len(e.engines.streams) > 0
}

// beginCapture waits for a drain that is under way, which would break the capture.
func (e *engines) beginCapture(announced bool) {
	e.mu.Lock()
	if e.captures++; announced {
		e.announced++
	}
	running := e.drain
	e.mu.Unlock()
	if running != nil {
		<-running.done
	}
}

func (e *engines) endCapture(announced bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.captures--; announced {
		e.announced--
	}
}

// Drain waits for all the work that is queued on the device. It fails with ErrCapturing during any capture.
func (e *Events) Drain() error {
	e.Settle() // One that is under way does not cover the latest work.
	return e.awaitDrain(context.Background())
}

// Settle waits for a drain that is under way, and starts none.
func (e *Events) Settle() {
	e.engines.mu.RLock()
	running := e.engines.drain
	e.engines.mu.RUnlock()
	if running != nil {
		<-running.done
	}
}

// awaitDrain joins the drain that is under way, or starts one.
func (e *Events) awaitDrain(ctx context.Context) error {
	e.engines.mu.Lock()
	running, err := e.startDrain()
	e.engines.mu.Unlock()
	if err != nil {
		return err
	}
	select {
	case <-running.done:
		return running.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// startDrain needs engines.mu.
func (e *Events) startDrain() (*drain, error) {
	all := &e.engines
	if all.drain != nil {
		return all.drain, nil
	}
	if all.captures > 0 {
		return nil, ErrCapturing
	}
	var covered []Mark
	for t := range all.streams {
		if t.engine.sealed {
			covered = append(covered, Mark{t, lastTicket})
		} else {
			covered = append(covered, t.BeforeEvent())
		}
	}
	all.drain = &drain{done: make(chan struct{})}
	go e.runDrain(all.drain, covered)
	return all.drain, nil
}

func (e *Events) runDrain(d *drain, covered []Mark) {
	defer close(d.done)
	d.err = e.dev.Synchronize()
	all := &e.engines
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.drain = nil; d.err != nil {
		return
	}
	for _, m := range covered {
		t := m.Timeline
		t.advance(m.Ticket)
		t.mu.Lock()
		t.retireReached()
		t.mu.Unlock()
		if m.Ticket == lastTicket {
			delete(all.streams, t)
			all.unended--
		}
	}
}
