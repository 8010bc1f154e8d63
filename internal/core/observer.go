package core

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Observer watches every allocator of a device but the internal ones. Any of its functions may be nil, and each is
// called on many goroutines at once.
type Observer struct {
	// SampleRate is the mean number of bytes between the blocks that the observer sees. With 0 it sees them all.
	SampleRate int
	// Stacks asks for the call stack of each allocation and failure that it sees.
	Stacks bool

	// See is called with a shard's lock held, so it must be quick and must not call the device. A block's Freed comes
	// before any later Allocated of its addresses. It is never called once detach has returned.
	See func(Change)
	// Refuse is asked once for each allocation, and each Resize that needs memory. An error fails the request as out
	// of memory, and is quoted in the message. No lock is held.
	Refuse func(a *Allocator, size int) error
	// Release is given a block that was seen, after its Freed and before its memory can be reused, with no lock held.
	// The marks cover the work that may still touch it. It returns them, with one for any work that it queues.
	// A block that is resized in place is not released.
	Release func(b *Allocation, marks []timeline.Mark) []timeline.Mark
	// Holders says who holds the memory of some allocators, for an out-of-memory error or a leak report.
	Holders func(among []*Allocator) string
}

// Op is what happened to a block.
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
	Weight    float64   // how many such blocks it stands for: 1 over its chance of being seen
	Tag       any       // the observer's own

	observer *Observer
}

// observers is a device's list, which is replaced rather than changed.
type observers struct {
	changing sync.Mutex
	list     atomic.Pointer[[]*Observer]
}

// Observe attaches an observer, which first sees the blocks that are live as Found.
func (d *Device) Observe(o Observer) (detach func(), err error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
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
	if !Hooks || a.role == roleInternal || a.dev == nil {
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
	if _, refused := errors.AsType[*OutOfMemory](err); !refused {
		return
	}
	a.mu.Lock()
	a.failures++
	a.mu.Unlock()
	a.shared.Mu.Lock()
	defer a.shared.Mu.Unlock()
	if w := a.shared.observation; w != nil {
		w.reportFailure(a, size)
	}
}

// holders is "" unless an observer knows who holds the memory of a and its rivals.
func (a *Allocator) holders(rivals []*Allocator) string {
	for _, o := range a.observers() {
		if o.Holders != nil {
			if text := o.Holders(append(rivals, a)); text != "" {
				return "; " + text
			}
		}
	}
	return ""
}

// releaseSeen is free for memory that observers have seen.
func (a *Allocator) releaseSeen(seen []*Allocation, m memory, marks []timeline.Mark) {
	if Hooks {
		for _, b := range seen {
			if release := b.observer.Release; release != nil {
				marks = release(b, marks)
			}
		}
	}
	a.free(m, marks)
}
