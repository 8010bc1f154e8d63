// Package timeline answers "has the work that was queued on this stream by then finished?" without a driver call
// at the time of asking.
//
// A ticket names a moment in a stream. Taking one is a single load: it is the number of the next fence, an event
// that is recorded only when somebody needs the answer. Any fence with that number or a later one covers the ticket.
// Ticket 0 is always reached.
package timeline

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Errors of a stream that cannot take a fence.
var (
	ErrClosed    = errors.New("closed")
	ErrCapturing = errors.New("the stream is capturing a graph")

	errStreamClosed = fmt.Errorf("the stream is %w", ErrClosed)
)

// lastTicket numbers the fence that Seal records, so that it covers tickets taken afterwards too.
const lastTicket = math.MaxUint64

// Timeline follows one stream, and outlives it.
type Timeline struct {
	issued atomic.Uint64 // raised before each fence or query, so a ticket taken earlier is covered by it
	done   atomic.Uint64
	kernel atomic.Uint64 // the ticket after the last kernel
	run    atomic.Uint64 // the ticket after the user's last function
	wanted atomic.Uint64 // see Claim
	lent   atomic.Bool   // other libraries may queue kernels
	fault  atomic.Pointer[error]

	dev    driver.Device
	events *Events
	stream driver.Stream
	engine *engineStream // nil unless it is from NewEngine

	use    lockrank.RWMutex[lockrank.StreamHandle] // read-held across every call that names the stream
	sealed bool                                    // under use
	frozen bool                                    // under use; see Freeze

	fenceLock chan struct{} // a lock that waits can give up on; it keeps fences in ticket order

	mu      lockrank.Mutex[lockrank.Fences]
	fences  []*fence    // oldest first
	waits   []wait      // oldest first
	waiting atomic.Bool // there are waits
}

// New starts to follow s.
func New(events *Events, s driver.Stream) *Timeline {
	return &Timeline{dev: events.dev, events: events, stream: s, fenceLock: make(chan struct{}, 1)}
}

// Ticket covers all the work queued so far.
func (t *Timeline) Ticket() uint64 { return t.issued.Load() + 1 }

// Now is Ticket, as a Mark.
func (t *Timeline) Now() Mark { return Mark{t, t.Ticket()} }

// Claim is Ticket for a free that follows work which nobody has noted, and so that no earlier Sync can have covered.
func (t *Timeline) Claim() uint64 {
	ticket := t.Ticket()
	if t.wanted.Load() != ticket {
		t.wanted.Store(ticket)
	}
	return ticket
}

// BeforeStall is called before work is queued that may block the stream. It fences the last claim, if nothing has. Do
// not call it between Enter and Exit.
func (t *Timeline) BeforeStall() { Mark{t, t.wanted.Load()}.Fence() }

// NoteKernel says that a kernel or a graph has just been queued.
func (t *Timeline) NoteKernel() { raise(&t.kernel, t.Ticket()) }

// Lend says that from now on other libraries may queue kernels, which nobody notes.
func (t *Timeline) Lend() {
	if !t.Lent() {
		t.lent.Store(true)
	}
}

// Lent reports whether Lend has been called.
func (t *Timeline) Lent() bool { return t.lent.Load() }

// KernelTicket covers all the kernels queued so far.
func (t *Timeline) KernelTicket() uint64 {
	if t.Lent() {
		return t.Ticket()
	}
	return t.kernel.Load()
}

// NoteRun says that a function of the user's has just been queued.
func (t *Timeline) NoteRun() { raise(&t.run, t.Ticket()) }

// RunTicket covers all the functions that have been noted.
func (t *Timeline) RunTicket() uint64 { return t.run.Load() }

// Done is the greatest ticket known to be reached.
func (t *Timeline) Done() uint64 { return t.done.Load() }

// Enter keeps the stream's handle valid until Exit. Calls must not nest, and must not span a wait.
func (t *Timeline) Enter() (driver.Stream, error) {
	t.use.RLock()
	if t.sealed {
		t.use.RUnlock()
		return 0, errStreamClosed
	}
	return t.stream, nil
}

// Exit ends a successful Enter.
func (t *Timeline) Exit() { t.use.RUnlock() }

// Queue calls queue between Enter and Exit.
func (t *Timeline) Queue(queue func(driver.Stream) error) error {
	s, err := t.Enter()
	if err != nil {
		return err
	}
	defer t.Exit()
	return queue(s)
}

// QueueUncaptured is Queue for work that must not go into a graph.
func (t *Timeline) QueueUncaptured(queue func(driver.Stream) error) error {
	return t.Queue(func(s driver.Stream) error {
		if err := t.refuseCapture(); err != nil {
			return err
		}
		return queue(s)
	})
}

// Fail notes that work on the stream gave a wrong result or none. The first error stays.
func (t *Timeline) Fail(err error) { t.fault.CompareAndSwap(nil, &err) }

// Fault is the error given to Fail, if any.
func (t *Timeline) Fault() error {
	t.events.Probe()
	if err := t.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// Seal records a last fence, after which the timeline never names the stream again. It does not wait for the work.
// If it fails, the stream stays open.
func (t *Timeline) Seal() error {
	t.use.Lock()
	defer t.use.Unlock()
	if t.sealed {
		return errStreamClosed
	}
	if t.frozen {
		return ErrCapturing
	}
	if t.engine != nil {
		t.endEngine()
	}
	if t.dev.Latch().Err() == nil {
		// An engine is about to destroy its stream whatever we answer, and a drain can stand in for the fence.
		if err := t.recordFence(lastTicket); err != nil && !errors.Is(err, driver.ErrDeviceLost) && t.engine == nil {
			return err
		}
	}
	t.sealed = true
	if t.engine != nil {
		t.sealEngine()
	}
	return nil
}

// Ended reports whether the stream is known to be sealed with all its work done.
func (t *Timeline) Ended() bool { return t.Done() == lastTicket }

// Finished is Ended after asking the driver.
func (t *Timeline) Finished() bool { return t.Ended() || t.poll() == nil && t.Ended() }

// Handle names the stream in reports. Enter gives it for use.
func (t *Timeline) Handle() uintptr { return uintptr(t.stream) }

// Abandon gives up a sealed timeline's events, when nobody will ask about it again.
func (t *Timeline) Abandon() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retire(len(t.fences))
}

func (t *Timeline) advance(ticket uint64) {
	raise(&t.done, ticket)
	if t.waiting.Load() {
		t.passOn(ticket)
	}
}

func raise(value *atomic.Uint64, least uint64) {
	for now := value.Load(); now < least && !value.CompareAndSwap(now, least); {
		now = value.Load()
	}
}
