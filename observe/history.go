package observe

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/tracelog"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ops/alloclog"
)

const defaultHistoryEvents = 100_000

// HistoryConfig holds the settings of [StartHistory].
type HistoryConfig struct {
	// Events is how many of the latest events to keep; by default 100,000. Each takes about 120 bytes and its stack.
	Events int
	// Kinds is the memory to record. The default is [gpumem.GPU] alone, since a log does not tell kinds apart.
	Kinds []gpumem.Kind
	// NoStacks leaves out the call stacks, which take most of the time.
	NoStacks bool

	_ struct{}
}

type action uint8

// A Resize that changes the capacity is an allocation and a free.
const (
	allocated action = iota + 1
	freed
	failed   // for lack of memory
	existing // allocated before the oldest event kept
)

type event struct {
	Action    action
	Kind      gpumem.Kind
	Time      time.Time
	Allocator string
	Addr      uintptr
	Stream    uintptr // the handle of the stream that made the allocation, or 0
	Size      int
	Reserved  int // by all the device's allocators of that kind

	stack []uintptr
}

// History keeps a device's latest allocations and frees, and the older allocations that were live by then.
type History struct {
	dev   *core.Device
	kinds []driver.Kind
	limit int
	stop  func()

	mu      sync.Mutex
	ring    []event
	oldest  int
	before  map[uintptr]event // live before the oldest event
	stopped bool
	extents []extent // reserved when it stopped
}

var errNoHistory = errors.New("the history was never started; get one from StartHistory")

// StartHistory records until [History.Close], or until dev closes.
func StartHistory(dev *gpumem.Device, config HistoryConfig) (*History, error) {
	const op = "start a history"
	kinds, err := recordedKinds(config.Kinds)
	if err != nil {
		return nil, fail(op, err)
	}
	if config.Events < 0 {
		return nil, fail(op, fmt.Errorf("the number of events, %d, is negative", config.Events))
	}
	h := &History{dev: (*core.Device)(dev), kinds: kinds, limit: cmp.Or(config.Events, defaultHistoryEvents), before: map[uintptr]event{}}
	detach, err := h.dev.Observe(core.Observer{Stacks: !config.NoStacks, See: alloclog.Replayable(kinds, h.addEvent)})
	if err != nil {
		return nil, fail(op, err)
	}
	finish := sync.OnceFunc(func() {
		detach()
		extents := h.reservedExtents()
		h.mu.Lock()
		defer h.mu.Unlock()
		h.stopped, h.extents = true, extents
	})
	forget := h.dev.OnClose(func() error { finish(); return nil })
	h.stop = func() { forget(); finish() }
	return h, nil
}

// Close ends the recording. What has been recorded can still be written.
func (h *History) Close() error {
	if h != nil && h.stop != nil {
		h.stop()
	}
	return nil
}

var actionOf = [...]action{core.Allocated: allocated, core.Freed: freed, core.Failed: failed, core.Found: existing}

func (h *History) addEvent(c core.Change) {
	b, kind := c.Allocation, c.Allocation.Allocator.Kind()
	e := event{
		Action: actionOf[c.Op], Kind: gpumem.Kind(kind), Time: time.Now(), Allocator: b.Allocator.Name(),
		Addr: b.Addr, Stream: b.Stream.Handle(), Size: b.Size, Reserved: h.dev.Reserved(kind), stack: b.Stack,
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.ring) < h.limit {
		h.ring = append(h.ring, e)
		return
	}
	h.ring[h.oldest].applyTo(h.before)
	h.ring[h.oldest], h.oldest = e, (h.oldest+1)%h.limit
}

// applyTo updates a set of live allocations, by address, for the event.
func (e event) applyTo(live map[uintptr]event) {
	switch e.Action {
	case allocated, existing:
		live[e.Addr] = e
	case freed:
		delete(live, e.Addr)
	case failed:
	}
}

// events lists the history, oldest first. Every free follows its allocation's event, so a running sum gives the bytes
// in use. Allocations from before the oldest event kept bear that event's time.
func (h *History) events() []event {
	if h == nil {
		return nil
	}
	h.mu.Lock()
	events := slices.AppendSeq(make([]event, 0, len(h.before)+len(h.ring)), maps.Values(h.before))
	older := len(events)
	events = append(append(events, h.ring[h.oldest:]...), h.ring[:h.oldest]...)
	h.mu.Unlock()

	slices.SortFunc(events[:older], func(a, b event) int { return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Addr, b.Addr)) })
	for i := range older {
		events[i].Action, events[i].Time = existing, events[older].Time
	}
	return events
}

func (h *History) checkWrite(w io.Writer) error {
	switch {
	case h == nil || h.dev == nil:
		return errNoHistory
	case w == nil:
		return errNoWriter
	}
	return nil
}

// WriteLog writes the history so far as an RMM log, which gpumem replay and package trace read. It begins with the
// allocations that were live before the oldest event kept, so every free has its allocation.
func (h *History) WriteLog(w io.Writer) error {
	const op = "write the log"
	if err := h.checkWrite(w); err != nil {
		return fail(op, err)
	}
	actions := [...]string{allocated: tracelog.Allocate, existing: tracelog.Allocate, freed: tracelog.Free, failed: tracelog.AllocateFailure}
	log, clock := tracelog.NewWriter(w), tracelog.NewClock(time.Now())
	for _, e := range h.events() {
		row := tracelog.Row{Time: clock.At(e.Time), Action: actions[e.Action], Pointer: uint64(e.Addr), Size: e.Size, Stream: uint64(e.Stream)}
		if err := log.Write(row); err != nil {
			return fail(op, err)
		}
	}
	return fail(op, log.Flush())
}
