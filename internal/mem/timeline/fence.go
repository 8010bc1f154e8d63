package timeline

import (
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// maxFences bounds the events queued on one stream. A full driver queue blocks its caller, and a crowd that waits
// for a stalled stream must not fill it. Later tickets share a fence that is recorded when there is room.
const maxFences = 128

type fence struct {
	ticket uint64
	event  driver.Event
	linked []*fence // the same moment in the streams that an engine's stream is linked to
	users  int      // the timeline's list counts as one; under Timeline.mu
}

// Events recycles the fences of one device's timelines.
type Events struct {
	dev      driver.Device
	spinners atomic.Int32 // goroutines that are spinning in a Sync
	probes   probes
	engines  engines

	mu   lockrank.Mutex[lockrank.EventCache]
	idle []*fence
}

// NewEvents makes an empty cache.
func NewEvents(dev driver.Device) *Events { return &Events{dev: dev} }

func (e *Events) get() (*fence, error) {
	e.mu.Lock()
	if last := len(e.idle) - 1; last >= 0 {
		f := e.idle[last]
		e.idle = e.idle[:last]
		e.mu.Unlock()
		return f, nil
	}
	e.mu.Unlock()
	event, err := e.dev.NewEvent(false)
	return &fence{event: event}, err
}

func (e *Events) put(f *fence) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.idle = append(append(e.idle, f), f.linked...)
	f.linked = nil
}

// each visits the fence's events until one fails.
func (f *fence) each(visit func(driver.Event) error) error {
	for _, other := range f.linked {
		if err := visit(other.event); err != nil {
			return err
		}
	}
	return visit(f.event)
}

func (f *fence) done(dev driver.Device) (bool, error) {
	for _, other := range f.linked {
		if done, err := dev.EventDone(other.event); !done {
			return false, err
		}
	}
	return dev.EventDone(f.event)
}

// Trim destroys the events that no timeline is using. Once every timeline has been abandoned, that is all of them.
func (e *Events) Trim(releases *backlog.Backlog) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, f := range e.idle {
		releases.Do(func() error { return e.dev.DestroyEvent(f.event) })
	}
	e.idle = nil
}

// recordFence adds a fence, numbered ticket or, given 0, with the next number. The caller has entered and holds
// t.fenceLock, or holds t.use for writing.
func (t *Timeline) recordFence(ticket uint64) error {
	var links []*Timeline
	if t.engine != nil {
		t.events.engines.mu.RLock()
		defer t.events.engines.mu.RUnlock()
		var err error
		if links, err = t.askable(); err != nil {
			return err
		}
	}
	if err := t.refuseCapture(); err != nil {
		return err
	}
	f, err := t.events.get()
	if err != nil {
		return err
	}
	f.ticket, f.users = max(ticket, t.issued.Add(1)), 1
	if err = t.dev.Record(f.event, t.stream); err == nil {
		err = t.events.recordLinks(f, links)
	}
	if err != nil {
		t.events.put(f)
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.fences = append(t.fences, f)
	return nil
}

// cover records a fence for ticket unless it has one, or the stream has its share already and force is false. The
// caller holds t.fenceLock, which cover releases.
func (t *Timeline) cover(ticket uint64, force bool) error {
	defer func() { <-t.fenceLock }()
	if _, err := t.Enter(); err != nil {
		if t.engine != nil && !t.hasFence(ticket) {
			return errUnfenced
		}
		return nil //nolint:nilerr // The last fence covers every ticket.
	}
	defer t.Exit()
	t.mu.Lock()
	needed := !t.covered(ticket) && (force || len(t.fences) < maxFences)
	t.mu.Unlock()
	if !needed {
		return nil
	}
	return t.recordFence(0)
}

func (t *Timeline) hasFence(ticket uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.covered(ticket)
}

// covered needs t.mu.
func (t *Timeline) covered(ticket uint64) bool {
	return t.Done() >= ticket || len(t.fences) > 0 && t.fences[len(t.fences)-1].ticket >= ticket
}

// acquireFence returns the first fence that covers ticket, or failing that the oldest, or nil. Its event is not recycled
// before releaseFence.
func (t *Timeline) acquireFence(ticket uint64) *fence {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.fences) == 0 {
		return nil
	}
	first := slices.IndexFunc(t.fences, func(f *fence) bool { return f.ticket >= ticket })
	f := t.fences[max(first, 0)]
	f.users++
	return f
}

// releaseFence ends an acquireFence, and retires the fences that are known to be reached.
func (t *Timeline) releaseFence(f *fence) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop(f)
	t.retireReached()
}

// retireReached needs t.mu.
func (t *Timeline) retireReached() {
	reached, done := 0, t.Done()
	for reached < len(t.fences) && t.fences[reached].ticket <= done {
		reached++
	}
	t.retire(reached)
}

// retire needs t.mu.
func (t *Timeline) retire(count int) {
	for _, f := range t.fences[:count] {
		t.drop(f)
	}
	t.fences = slices.Delete(t.fences, 0, count)
}

func (t *Timeline) drop(f *fence) {
	if f.users--; f.users == 0 {
		t.events.put(f)
	}
}

// poll asks the driver about the oldest fences until it meets one that is not done.
func (t *Timeline) poll() error {
	for {
		f := t.acquireFence(0)
		if f == nil {
			return nil
		}
		done, err := f.done(t.dev)
		if done {
			t.advance(f.ticket)
		}
		t.releaseFence(f)
		if !done {
			return err
		}
	}
}
