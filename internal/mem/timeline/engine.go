package timeline

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
)

// An engine's streams differ from ours in three ways. The engine may destroy one without a word, so one that it has not
// vouched for is never named outside the engine's own calls. It may use memory on a second stream without saying so,
// which a link allows for. And it says only that it is capturing, not on which streams.

// errUnfenced never leaves the package: whoever has to wait drains the device instead.
var errUnfenced = errors.New("the stream takes no fences")

// engineStream is under engines.mu.
type engineStream struct {
	fenced bool // the handle may be named at any time
	barred bool // for good, from being fenced
	ending bool // Seal has begun, so its last fence would miss a new link
	sealed bool
	links  []*Timeline

	// These need no lock.
	outlived            atomic.Bool  // see Outlived
	nextFence, nextPoll atomic.Int64 // see enginePace
}

// NewEngine follows an engine's stream, which takes no fences until AllowFences.
func NewEngine(events *Events, s driver.Stream) *Timeline {
	t := New(events, s)
	t.engine = new(engineStream)
	e := &events.engines
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.streams == nil {
		e.streams = map[*Timeline]struct{}{}
	}
	e.streams[t] = struct{}{}
	return t
}

// IsEngines reports whether t is from NewEngine.
func (t *Timeline) IsEngines() bool { return t.engine != nil }

// AllowFences says that the handle of an engine's stream stays valid until Seal.
func (t *Timeline) AllowFences() {
	t.events.engines.mu.Lock()
	defer t.events.engines.mu.Unlock()
	t.engine.fenced = !t.engine.sealed
}

// BarFences says that any stream may be using the memory of this engine's stream, so that only a drain shows its tickets
// to be reached. It reports false if the stream has closed.
func (t *Timeline) BarFences() bool {
	t.events.engines.mu.Lock()
	defer t.events.engines.mu.Unlock()
	if t.engine.ending {
		return false
	}
	t.engine.barred = true
	return true
}

// Link makes the later fences of an engine's stream cover the work of another too. It reports false if t has closed.
func (t *Timeline) Link(other *Timeline) bool {
	mu := &t.events.engines.mu
	mu.RLock()
	ending, linked := t.engine.ending, t == other || slices.Contains(t.engine.links, other)
	mu.RUnlock()
	if ending || linked {
		return !ending
	}
	mu.Lock()
	defer mu.Unlock()
	if t.engine.ending {
		return false
	}
	t.engine.links = slices.DeleteFunc(t.engine.links, func(link *Timeline) bool { return link == other || link.Ended() })
	t.engine.links = append(t.engine.links, other)
	return true
}

// Outlived reports whether t is an engine's stream that has closed, and whose memory other streams may go on using. Its
// tickets do not cover that work.
func (t *Timeline) Outlived() bool { return t.engine != nil && t.engine.outlived.Load() }

// askable returns the links of an engine's stream if it and they may be named now. The caller read-holds engines.mu.
func (t *Timeline) askable() ([]*Timeline, error) {
	if !t.engine.fenced || t.engine.barred {
		return nil, errUnfenced
	}
	for _, link := range t.engine.links {
		if !link.engine.fenced && !link.Finished() {
			return nil, errUnfenced
		}
	}
	if t.events.engines.announced > 0 {
		return nil, ErrCapturing
	}
	return t.engine.links, nil
}

// NeedsDrain reports whether only a drain can show that the stream's present work has finished.
func (t *Timeline) NeedsDrain() bool {
	if t.engine == nil {
		return false
	}
	t.events.engines.mu.RLock()
	defer t.events.engines.mu.RUnlock()
	_, listed := t.events.engines.streams[t]
	return listed && (!t.engine.fenced || t.engine.barred)
}

// recordLinks adds the present moment of each open link to f.
func (e *Events) recordLinks(f *fence, links []*Timeline) error {
	for _, link := range links {
		if !link.engine.fenced {
			continue
		}
		if err := link.refuseForeignCapture(); err != nil {
			return err
		}
		other, err := e.get()
		if err != nil {
			return err
		}
		f.linked = append(f.linked, other)
		if err := e.dev.Record(other.event, link.stream); err != nil {
			return err
		}
	}
	return nil
}

// pollEngineIdle is pollIdle for an engine's stream, which the caller has entered.
func (t *Timeline) pollEngineIdle() bool {
	t.events.engines.mu.RLock()
	defer t.events.engines.mu.RUnlock()
	links, err := t.askable()
	if err != nil {
		return false
	}
	ticket := t.issued.Add(1)
	busy := func(line *Timeline) bool {
		if !line.engine.fenced {
			return false // askable has seen that it has finished.
		}
		idle, err := line.askIdle(line.stream, true)
		return !idle || err != nil
	}
	if busy(t) || slices.ContainsFunc(links, busy) {
		return false
	}
	t.advance(ticket)
	return true
}

// NoteUnused says that no memory waits for t, or ever will. Seal must follow.
func (t *Timeline) NoteUnused() { t.advance(lastTicket) }

// endEngine comes before the attempt at a last fence.
func (t *Timeline) endEngine() {
	t.events.engines.mu.Lock()
	defer t.events.engines.mu.Unlock()
	t.engine.ending = true
	t.engine.outlived.Store(!t.engine.fenced || t.engine.barred || len(t.engine.links) > 0)
}

// sealEngine follows the attempt at a last fence. Without one, the stream stays listed until a drain ends it.
func (t *Timeline) sealEngine() {
	e, hasLastFence := &t.events.engines, t.hasFence(lastTicket)
	e.mu.Lock()
	defer e.mu.Unlock()
	t.engine.fenced, t.engine.sealed, t.engine.links = false, true, nil
	if hasLastFence {
		delete(e.streams, t)
	} else if e.unended++; e.unended >= maxUnended {
		_, _ = t.events.startDrain() // If a capture is in the way, the next stream to close tries again.
	}
}
