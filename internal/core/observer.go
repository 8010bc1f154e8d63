package core

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Observer is the one way to attach to a device: profiles, logs, leak checks, poisoning and the race checker all use
// it. It watches every allocator but the internal ones. Any of its functions may be nil, and each is called on many
// goroutines at once. Only See is called with a lock held.
type Observer struct {
	// SampleRate is the mean number of bytes between the allocations that See is told of. With 0 it is told of all.
	SampleRate int
	// Stacks asks for the call stack of each allocation and failure that it sees.
	Stacks bool

	// See is called with a shard's spin lock held, so it must be quick, and must neither block nor call the device. An
	// allocation's Freed comes before any later Allocated of its addresses. See is never called once detach has returned.
	See func(Change)
	// AfterSee is called once that lock is free again, for work that may block. It may be called needlessly.
	AfterSee func()
	// Refuse is asked once for each allocation, and each Resize that needs memory. An error fails the request as out
	// of memory, and is quoted in the message.
	Refuse func(a *Allocator, size int) error
	// Prepare is given memory before its new owner is. Work of the last owner's may be queued on the allocating stream
	// until ready. Prepare reports whether it has queued work there too. Neither it nor Release is given memory that was
	// allocated inside a capture, which other graphs may be using.
	Prepare func(a *Allocation, ready timeline.Mark) (queued bool)
	// Release is given an allocation that was seen, after its Freed and before its memory can be reused. The marks
	// cover the work that may still touch it. It returns them, with one more for any work that it queues. An allocation
	// that is resized in place is not released.
	Release func(a *Allocation, marks []timeline.Mark) []timeline.Mark
	// Holders says who holds the memory of some allocators, for an out-of-memory error or a leak report.
	Holders func(among []*Allocator) string
	// Race is told of each race between streams. The checker must see all work, so a device takes one such observer,
	// before it has a stream, and tells it until it closes.
	Race func(streamrace.Race)
}

// Op is what happened to an allocation.
type Op uint8

// The operations.
const (
	Allocated Op = iota
	Freed        // by its last owner and hold
	Found        // live when the observer was attached; it has no stack
	Failed       // for lack of memory; it has no address or stream, and is never freed
)

// Change is one thing that an observer sees.
type Change struct {
	Op         Op
	Allocation *Allocation
	// Resize marks the halves of a Resize: a move is Allocated and then Freed, and a change in place the reverse.
	Resize bool
}

// Allocation is one observer's view of an allocation. The same pointer comes back when it is freed.
type Allocation struct {
	Allocator *Allocator
	Stream    *Stream // that allocated it; may be nil
	Addr      uintptr // may be 0 if Size is
	Size      int
	Stack     []uintptr // for callsite.Frames
	Weight    float64   // how many such allocations it stands for: 1 over its chance of being seen
	Tag       any       // the observer's own

	observer *Observer
}

// observers is a device's list, which is replaced rather than changed.
type observers struct {
	changing lockrank.Mutex[lockrank.Observers]
	list     atomic.Pointer[[]*Observer]
}

// Observe attaches an observer, which first sees the allocations that are live as Found.
func (d *Device) Observe(o Observer) (detach func(), err error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	if o.Race != nil {
		if err := d.startChecker(o.Race); err != nil {
			return nil, err
		}
	}
	if o.AfterSee != nil {
		defer o.AfterSee()
	}
	d.changeObservers(func(list []*Observer) []*Observer { return append(list, &o) })
	return sync.OnceFunc(func() {
		d.changeObservers(func(list []*Observer) []*Observer {
			return slices.DeleteFunc(list, func(other *Observer) bool { return other == &o })
		})
	}), nil
}

func (d *Device) changeObservers(change func([]*Observer) []*Observer) {
	d.observers.changing.Lock()
	defer d.observers.changing.Unlock()
	list := change(slices.Clone(d.observers.now()))
	d.observers.list.Store(&list)
	for _, a := range d.liveAllocators() {
		for _, sh := range a.allShards() {
			sh.updateObservation()
		}
	}
}

func (o *observers) now() []*Observer {
	if list := o.list.Load(); list != nil {
		return *list
	}
	return nil
}

func (a *Allocator) observers() []*Observer {
	if a.role == roleInternal {
		return nil
	}
	return a.dev.observers.now()
}

// Name is not unique.
func (a *Allocator) Name() string { return a.cfg.Name }

// Kind is that of all the allocator's buffers.
func (a *Allocator) Kind() driver.Kind { return a.cfg.Kind }

// Allocators lists the open allocators that users can see, oldest first.
func (d *Device) Allocators() []*Allocator {
	return slices.DeleteFunc(d.liveAllocators(), func(a *Allocator) bool { return a.role == roleInternal })
}

// askObservers lets an observer refuse a request.
func (a *Allocator) askObservers(size int) error {
	for _, o := range a.observers() {
		if o.Refuse == nil {
			continue
		}
		if reason := o.Refuse(a, size); reason != nil {
			err := a.outOfMemory(size, &pool.Shortage{Refusal: reason})
			a.noteOutcome(size, err)
			return err
		}
	}
	return nil
}

// noteOutcome counts and shows a request that failed for lack of memory.
func (a *Allocator) noteOutcome(size int, err error) {
	e, refused := errors.AsType[*OutOfMemory](err)
	if !refused {
		return
	}
	if e.serial == a.serial { // A request can draw on several allocators.
		a.remember(e)
	}
	a.mu.Lock()
	a.failures[e.Bound]++
	a.mu.Unlock()
	a.shared.Mu.Lock()
	if w := a.shared.observation; w != nil {
		w.reportFailure(a, size)
	}
	a.shared.Mu.Unlock()
	a.afterSee()
}

// holders is "" unless an observer knows who holds the memory of a and its competitors.
func (a *Allocator) holders(competitors []*Allocator) string {
	for _, o := range a.observers() {
		if o.Holders != nil {
			if text := o.Holders(append(competitors, a)); text != "" {
				return "; " + text
			}
		}
	}
	return ""
}

// afterSee follows every unlocking of a shard under which observers may have seen something.
func (a *Allocator) afterSee() {
	for _, o := range a.observers() {
		if o.AfterSee != nil {
			o.AfterSee()
		}
	}
}

// releaseSeen is free for memory whose Freed observers have just seen.
func (a *Allocator) releaseSeen(seen []*Allocation, m memory, marks []timeline.Mark) {
	a.afterSee()
	for _, allocation := range seen {
		if release := allocation.observer.Release; release != nil && m.temporary == nil {
			marks = release(allocation, marks)
		}
	}
	a.free(m, marks)
}

// prepare gives new memory to the observers' Prepare. The caller holds a ref on one of a's entries, which keeps a from
// going to sleep.
func (a *Allocator) prepare(s *Stream, m memory) (queued bool) {
	if m.temporary != nil {
		return false
	}
	ready := m.readyMark(s)
	for _, o := range a.observers() {
		if o.Prepare != nil && o.Prepare(&Allocation{Allocator: a, Stream: s, Addr: m.addr, Size: m.size}, ready) {
			queued = true
		}
	}
	return queued
}

// Closed reports whether a's Close, or its device's, has begun.
func (a *Allocator) Closed() bool { return a.gate.isShut() }

// MayOverwrite reports whether an observer's Prepare or Release may write to a's memory: it is there, it is not
// the user's own, and no other process can see it.
func (a *Allocator) MayOverwrite() bool {
	return !a.asleep.Load() && a.cfg.Resource == nil && !a.cfg.Shareable
}
