package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

// Device finds the streams behind an engine's handles.
type Device struct {
	table *Table
	core  *core.Device
	last  atomic.Pointer[core.Stream] // that was found; never a loan

	counts Counts // under Table.mu

	mu       sync.Mutex
	adopted  map[uintptr]*core.Stream
	loans    map[uintptr]*loan
	pruning  prune.Schedule // of loans
	everyone *core.Stream   // see anyStream
	// linkedLoans is the handles that were linked while not adopted, and so are private if they ever are. Once it has
	// overflowed, any handle may be one.
	linkedLoans map[uintptr]bool
	overflowed  bool
	// retiring is set while graph memory waits for a drain, which nothing else may ask for.
	retiring atomic.Bool
}

// loan is a stream that the engine has not adopted.
type loan struct {
	stream *core.Stream
	id     uint64       // the driver gives a destroyed stream's handle to a new one, but not this
	users  atomic.Int64 // blocks that it may still be given work on; it rises under Device.mu
}

// release ends one use. l may be nil.
func (l *loan) release() {
	if l != nil {
		l.users.Add(-1)
	}
}

// minLoansToPrune keeps an engine with a few streams from having them closed and found again.
const minLoansToPrune = 64

// maxLinkedLoans bounds Device.linkedLoans, since nothing says that such a stream has ended.
const maxLinkedLoans = 4096

// NewDevice keeps its blocks in t.
func (t *Table) NewDevice(dev *core.Device) *Device {
	return &Device{table: t, core: dev, adopted: map[uintptr]*core.Stream{}, loans: map[uintptr]*loan{}, linkedLoans: map[uintptr]bool{}}
}

// Core is the device that d was made with.
func (d *Device) Core() *core.Device { return d.core }

// canonical makes one handle of the two that CUDA's default stream has.
func canonical(handle uintptr) uintptr {
	const legacyStream = 1
	if handle == legacyStream {
		return 0
	}
	return handle
}

// stream finds a handle's stream. If it is a loan, that has gained a user.
func (d *Device) stream(handle uintptr) (*core.Stream, *loan, error) {
	if s := d.last.Load(); s != nil && s.Handle() == handle && !s.Closed() {
		return s, nil, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.lasting(handle)
	if err != nil {
		return nil, nil, err
	}
	if s != nil {
		d.last.Store(s)
		return s, nil, nil
	}
	l, err := d.borrow(handle)
	if err != nil {
		return nil, nil, fmt.Errorf("stream %#x: %w", handle, err)
	}
	l.users.Add(1)
	return l.stream, l, nil
}

// lasting is nil for a handle that would be a loan. It needs d.mu.
func (d *Device) lasting(handle uintptr) (*core.Stream, error) {
	if s := d.adopted[handle]; s != nil && !s.Closed() {
		return s, nil
	}
	if s := d.core.StreamOf(handle); s != nil || handle != 0 {
		return s, nil
	}
	return d.adopt(0)
}

// borrow needs d.mu.
func (d *Device) borrow(handle uintptr) (*loan, error) {
	if l, err := d.sameLoan(handle); l != nil || err != nil {
		return l, err
	}
	s, err := d.core.AdoptEngineStream(handle)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	l := &loan{stream: s}
	if l.id, err = d.identify(handle); err != nil {
		return nil, errors.Join(err, closeUnused(s))
	}
	if len(d.loans) >= minLoansToPrune && d.pruning.Due(len(d.loans)) {
		d.loans = prune.Map(&d.pruning, d.loans, func(_ uintptr, l *loan) bool { return l.users.Load() == 0 && l.stream.Close() == nil })
	}
	d.loans[handle] = l
	return l, nil
}

// closeUnused closes a stream that has had no memory, and so must not count among those that a drain is started for.
func closeUnused(s *core.Stream) error {
	s.Timeline().NoteUnused()
	return s.Close()
}

// sameLoan is nil unless the handle is a loan, and still that of the same stream. It needs d.mu.
func (d *Device) sameLoan(handle uintptr) (*loan, error) {
	l := d.loans[handle]
	if l == nil {
		return nil, nil
	}
	id, err := d.identify(handle)
	if err != nil {
		return nil, err
	}
	if id == l.id && !l.stream.Closed() {
		return l, nil
	}
	delete(d.loans, handle)
	return nil, l.stream.Close()
}

func (d *Device) identify(handle uintptr) (id uint64, err error) {
	err = d.core.Call(func(drv driver.Device) error {
		if id, err = drv.StreamID(driver.Stream(handle)); err == nil || errors.Is(err, driver.ErrDeviceLost) {
			return err
		}
		if capturing, _ := drv.Capturing(driver.Stream(handle)); capturing {
			return fmt.Errorf("%w, and nothing would keep the memory for that graph; announce the capture first", core.ErrCapturing)
		}
		return fmt.Errorf("%w: it may have been destroyed: %w", ErrInvalid, err)
	})
	return id, err
}

// Adopt takes the engine's word that a handle stays valid until Forget, which lets the stream's freed memory serve others
// as soon as its work has finished. A private stream's does not, as if it were a loan.
func (d *Device) Adopt(handle uintptr, private bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.adopt(canonical(handle))
	if err != nil {
		return fmt.Errorf("adopt stream %#x: %w", handle, err)
	}
	if private {
		s.Timeline().BarFences()
	}
	return nil
}

// adopt needs d.mu.
func (d *Device) adopt(handle uintptr) (*core.Stream, error) {
	s := d.adopted[handle]
	if s != nil && !s.Closed() {
		return s, nil
	}
	l, err := d.sameLoan(handle)
	if err != nil {
		return nil, err
	}
	if l != nil {
		s = l.stream
		delete(d.loans, handle)
	} else if s, err = d.core.AdoptEngineStream(handle); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if handle != 0 && (d.linkedLoans[handle] || d.overflowed) {
		s.Timeline().BarFences()
	}
	s.Timeline().AllowFences()
	d.adopted[handle] = s
	return s, nil
}

// Forget says that a stream will get no more work. It does nothing for one that is not known.
func (d *Device) Forget(handle uintptr) error {
	if handle = canonical(handle); handle == 0 {
		return fmt.Errorf("forget stream: %w: the default stream never ends", ErrInvalid)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.adopted[handle]
	if l := d.loans[handle]; l != nil {
		s = l.stream
	}
	delete(d.adopted, handle)
	delete(d.loans, handle)
	delete(d.linkedLoans, handle)
	return s.Close()
}

// Link says that each of two streams may use the other's memory with no RecordStream. What is freed on one then serves
// a third only when both have finished the work that they had by then.
func (d *Device) Link(a, b uintptr) error {
	a, b = canonical(a), canonical(b)
	for _, pair := range [][2]uintptr{{a, b}, {b, a}} {
		d.mu.Lock()
		s, err := d.lasting(pair[0])
		if s == nil && err == nil {
			d.noteLinkedLoan(pair[0])
		}
		d.mu.Unlock()
		if err != nil {
			return fmt.Errorf("link streams %#x and %#x: %w", a, b, err)
		}
		if s != nil {
			d.link(s, pair[1])
		}
	}
	return nil
}

// noteLinkedLoan needs d.mu.
func (d *Device) noteLinkedLoan(handle uintptr) {
	if len(d.linkedLoans) < maxLinkedLoans {
		d.linkedLoans[handle] = true
	} else if !d.linkedLoans[handle] {
		d.overflowed = true
	}
}

// link is one direction of Link. A stream that cannot be asked makes the other private. It reports false if s has closed, or
// is not an engine's.
func (d *Device) link(s *core.Stream, other uintptr) bool {
	if !s.Timeline().IsEngines() {
		return false
	}
	if user := d.askable(other); user != nil {
		return s.Timeline().Link(user.Timeline())
	}
	return s.Timeline().BarFences()
}

// askable is nil unless the engine has adopted the handle.
func (d *Device) askable(handle uintptr) *core.Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s, _ := d.lasting(handle); s != nil && s.Timeline().IsEngines() { // A failure leaves it nil.
		return s
	}
	return nil
}

// anyStream stands for all the device's streams, known or not: only a drain shows that its work has finished.
func (d *Device) anyStream() (s *core.Stream, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.everyone == nil {
		d.everyone, err = d.core.AdoptEngineStream(0)
	}
	return d.everyone, err
}

// Sync waits for the work that is queued on one stream, and remembers nothing of it.
func (d *Device) Sync(handle uintptr) error {
	s, err := d.core.AdoptEngineStream(handle)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	s.Timeline().AllowFences()
	err = s.Sync(context.Background())
	s.Timeline().BarFences() // It needs no last fence.
	return errors.Join(err, closeUnused(s))
}

// Drain waits for all the work on the device. It fails with ErrCapturing during a capture, which it would break.
func (d *Device) Drain() error {
	if err := d.core.Enter(); err != nil {
		return err
	}
	defer d.core.Exit()
	d.retiring.Store(false)
	err := d.core.Fences().Drain()
	if err != nil {
		d.retiring.Store(true)
	}
	return err
}

// Close lets go of the engine's streams, which get no more work on the table's memory.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	errs := []error{d.everyone.Close()}
	for _, s := range d.adopted {
		errs = append(errs, s.Close())
	}
	for _, l := range d.loans {
		errs = append(errs, l.stream.Close())
	}
	clear(d.adopted)
	clear(d.loans)
	d.everyone = nil
	return errors.Join(errs...)
}
