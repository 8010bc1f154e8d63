package core

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Stream is a queue of work on a device.
type Stream struct {
	_ [0]func() // The root's type must not promise to be comparable.

	dev      *Device
	shards   atomic.Pointer[[]*shard] // by allocator slot; replaced under mu
	branch   atomic.Pointer[branch]   // of the capture that takes the stream's work
	timeline *timeline.Timeline
	handle   driver.Stream
	priority int
	adopted  bool
	engines  bool               // see AdoptEngineStream
	owned    bool               // the handle is ours to destroy
	races    *streamrace.Stream // nil unless the device has a checker

	mu     lockrank.Mutex[lockrank.Stream]
	closed atomic.Bool // written under mu

	_     [cacheLine]byte // every call writes what follows, and a warm Alloc reads what is above
	calls callCount

	captureKey atomic.Uint64
}

// NewStream makes a stream.
func (d *Device) NewStream(priority int) (*Stream, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	handle, err := d.drv.NewStream(priority)
	if err != nil {
		return nil, err
	}
	return d.addStream(&Stream{handle: handle, priority: priority, owned: true}), nil
}

// AdoptStream wraps a foreign stream. Close destroys it only if owned is set.
func (d *Device) AdoptStream(handle uintptr, owned bool) (*Stream, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	if owned && driver.Stream(handle).IsDefault() {
		return nil, errors.New("a default stream cannot be owned")
	}
	priority, err := d.drv.AdoptStream(driver.Stream(handle))
	if err != nil {
		return nil, err
	}
	return d.addStream(&Stream{handle: driver.Stream(handle), priority: priority, adopted: true, owned: owned}), nil
}

func (d *Device) addStream(s *Stream) *Stream {
	if s.dev = d; s.engines {
		s.timeline = timeline.NewEngine(d.fences, s.handle)
	} else {
		s.timeline = timeline.New(d.fences, s.handle)
	}
	if s.adopted {
		s.timeline.Lend()
	}
	s.races = d.checker.Stream(uintptr(s.handle), s.adopted)
	s.shards.Store(&[]*shard{})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.streams[s] = struct{}{}
	if !s.engines {
		d.byHandle[s.handle] = s
	}
	return s
}

// Check reports why the stream cannot take work.
func (s *Stream) Check() error {
	switch {
	case s == nil || s.dev == nil:
		return errNoStream
	case s.dev.gate.isShut():
		return errDeviceClosed
	case s.closed.Load():
		return errStreamClosed
	}
	return s.dev.latch.Err()
}

// Device is nil for a nil stream.
func (s *Stream) Device() *Device {
	if s == nil {
		return nil
	}
	return s.dev
}

// Timeline is how work is queued on a stream that has passed Check.
func (s *Stream) Timeline() *timeline.Timeline { return s.timeline }

// Handle is 0 for a stream that is nil.
func (s *Stream) Handle() uintptr {
	if s == nil {
		return 0
	}
	return uintptr(s.handle)
}

// LendHandle is Handle for a caller that may queue work with it.
func (s *Stream) LendHandle() uintptr {
	if s != nil && s.timeline != nil {
		s.timeline.Lend()
	}
	return s.Handle()
}

// Priority is the number that the stream was made with.
func (s *Stream) Priority() int {
	if s == nil {
		return 0
	}
	return s.priority
}

// Sync waits for the work queued so far.
func (s *Stream) Sync(ctx context.Context) error {
	if err := s.Check(); err != nil {
		return err
	}
	if err := s.dev.Enter(); err != nil {
		return err
	}
	defer s.dev.Exit()
	queued := s.races.Now()
	return s.NoteWaited(queued, s.timeline.Sync(ctx))
}

// Run calls fn in stream order with the bytes of the buffers. Its error becomes the stream's fault.
func (s *Stream) Run(fn func([][]byte) error, buffers []Buffer) error {
	if err := s.Check(); err != nil {
		return err
	}
	if fn == nil {
		return errors.New("the function is nil")
	}
	if err := s.BeginUncapturedCall("a Go function"); err != nil {
		return err
	}
	defer s.EndCall()
	data := make([][]byte, len(buffers))
	for i, b := range buffers {
		ref, err := b.Acquire(s, Read)
		if err != nil {
			return fmt.Errorf("buffer %d: %w", i, err)
		}
		defer ref.Release() //nolint:gocritic // Every ref must last until the function is queued.
		if ref.Kind == driver.GPU && !s.dev.info.CPUAccess {
			return fmt.Errorf("buffer %d: %w", i, ErrNotHostVisible)
		}
		data[i] = ref.Bytes()
	}
	if s.races != nil {
		s.noteRun(buffers)
	}
	s.timeline.BeforeStall()
	defer s.timeline.NoteRun()
	return s.QueueOnCPU(func() {
		if err := fn(data); err != nil {
			s.timeline.Fail(fmt.Errorf("a function given to Run failed: %w", err))
		}
	})
}

// QueueOnCPU has fn called in stream order, on another goroutine.
func (s *Stream) QueueOnCPU(fn func()) error {
	if err := s.BeginUncapturedCall("work for the CPU"); err != nil {
		return err
	}
	defer s.EndCall()
	return s.timeline.Queue(func(handle driver.Stream) error { return s.dev.drv.Run(handle, fn) })
}

// Close does not wait: queued work still runs, and the stream's buffers stay valid.
func (s *Stream) Close() error {
	if s == nil || s.dev == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return nil
	}
	if err := s.timeline.Seal(); err != nil {
		return err
	}
	s.closed.Store(true)
	for _, sh := range *s.shards.Swap(&[]*shard{}) {
		if sh != nil {
			sh.leaveStream()
		}
	}
	d := s.dev
	if s.adopted {
		d.releases.Do(func() error { return d.drv.ForgetStream(s.handle) })
	}
	if s.owned {
		d.releases.Do(func() error { return d.drv.DestroyStream(s.handle) })
	}
	d.forgetStream(s)
	return nil
}

func (d *Device) forgetStream(s *Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// Looking at a few of the oldest keeps the list short, and closing thousands of busy streams linear.
	const look = 4
	oldest := min(len(d.draining), look)
	busy := slices.DeleteFunc(slices.Clone(d.draining[:oldest]), (*timeline.Timeline).Finished)
	d.draining = append(append(d.draining[oldest:], busy...), s.timeline)
	delete(d.streams, s)
	if d.byHandle[s.handle] == s {
		delete(d.byHandle, s.handle)
	}
}

// trimRecords forgets the closed streams that have finished, and destroys the fences that nothing is using.
func (d *Device) trimRecords() {
	if d.Enter() != nil {
		return
	}
	defer d.Exit()
	d.mu.Lock()
	d.draining = slices.Clone(slices.DeleteFunc(d.draining, (*timeline.Timeline).Finished))
	d.streams, d.byHandle = maps.Collect(maps.All(d.streams)), maps.Collect(maps.All(d.byHandle))
	d.mu.Unlock()
	d.fences.Trim(&d.releases)
}

// Enter is Check and the device's Enter. End it with the device's Exit.
func (s *Stream) Enter() error {
	if err := s.Check(); err != nil {
		return err
	}
	return s.dev.Enter()
}

// copyBytes queues a copy between two allocations of one allocator, or between GPU and pinned memory.
func (s *Stream) copyBytes(dst, src uintptr, size int, way Direction) (err error) {
	switch {
	case size == 0:
	case way == HostToHost: // The driver would make it during the call, out of stream order.
		err = s.QueueOnCPU(func() { copy(driver.Bytes(dst, size), driver.Bytes(src, size)) })
	default:
		err = s.timeline.Queue(func(handle driver.Stream) error { return s.dev.drv.Copy(handle, dst, src, size) })
	}
	return s.dev.CountCopy(way, size, err)
}
