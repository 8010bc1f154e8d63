package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// CUDA's special stream handles, and the priorities of its recent GPUs.
const (
	legacyStream    = 1 // and 0
	perThreadStream = 2

	highestPriority = -5
	lowestPriority  = 0
)

// stream is a queue. It outlives its handle for as long as it has work.
type stream struct {
	id       uint64
	priority int
	queue    []op    // not finished yet; a goroutine serves the stream exactly while there are any
	finished uint64  // operations so far
	branch   *branch // of a capture, which takes the work instead of the queue
}

func (s *stream) idle() bool { return len(s.queue) == 0 }

// position is the value that finished will have once everything now queued has run.
func (s *stream) position() uint64 { return s.finished + uint64(len(s.queue)) }

// liveStream finds a stream on which work may be queued.
func (d *Device) liveStream(handle driver.Stream) (*stream, error) {
	s, err := d.usableStream(handle)
	if err == nil && s.branch != nil {
		return nil, errCapturing
	}
	return s, err
}

// usableStream finds one that may be capturing, too.
func (d *Device) usableStream(handle driver.Stream) (*stream, error) {
	if err := d.usable(); err != nil {
		return nil, err
	}
	return d.stream(handle)
}

func (d *Device) stream(handle driver.Stream) (*stream, error) {
	if handle <= legacyStream {
		return &d.defaultStream, nil
	}
	return lookup(d.streams, "stream", handle)
}

// NewStream reuses the handle of the last stream to be destroyed, as CUDA tends to. The priority has no effect.
func (d *Device) NewStream(priority int) (driver.Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usable(); err != nil {
		return 0, err
	}
	var handle driver.Stream
	if last := len(d.spareStreams) - 1; last >= 0 {
		handle, d.spareStreams = d.spareStreams[last], d.spareStreams[:last]
	} else {
		handle = driver.Stream(d.newHandle())
	}
	d.lastStreamID++
	d.streams[handle] = &stream{id: d.lastStreamID, priority: min(max(priority, highestPriority), lowestPriority)}
	return handle, nil
}

// DestroyStream ends the handle. Queued work still runs.
func (d *Device) DestroyStream(handle driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, err := lookup(d.streams, "stream", handle); err != nil {
		return err
	}
	delete(d.streams, handle)
	d.spareStreams = append(d.spareStreams, handle)
	return nil
}

// AdoptStream accepts this device's live streams, and 0 or 1 for its default stream.
func (d *Device) AdoptStream(handle driver.Stream) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if handle == perThreadStream {
		return 0, errors.New("the per-thread default stream cannot be adopted, since goroutines change threads; create a stream")
	}
	s, err := d.usableStream(handle)
	if err != nil {
		return 0, err
	}
	d.adopted[handle]++
	return s.priority, nil
}

// ForgetStream ends one AdoptStream.
func (d *Device) ForgetStream(handle driver.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch d.adopted[handle] {
	case 0:
		return fmt.Errorf("forget stream %#x: it is not adopted", handle)
	case 1:
		delete(d.adopted, handle)
	default:
		d.adopted[handle]--
	}
	return nil
}

// StreamIdle reports whether all queued work has finished.
func (d *Device) StreamIdle(handle driver.Stream) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.liveStream(handle)
	return err == nil && s.idle(), err
}

// Capturing reports whether the stream is the origin or a branch of a capture that has not ended.
func (d *Device) Capturing(handle driver.Stream) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.usableStream(handle)
	return err == nil && s.branch != nil, err
}

// StreamID is 0 for the default stream.
func (d *Device) StreamID(handle driver.Stream) (uint64, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.liveStream(handle)
	if err != nil {
		return 0, err
	}
	return s.id, nil
}

// Synchronize waits for the work that is queued now.
func (d *Device) Synchronize() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usable(); err != nil {
		return err
	}
	var ends []*mark
	for s := range d.busy {
		ends = append(ends, d.markEnd(s))
	}
	for _, end := range ends {
		if err := d.waitUnlocked(context.Background(), end.reached); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) enqueue(s *stream, o op) {
	if s.idle() {
		if o.code == opRecord || o.code == opPoolFree {
			d.complete(&o) // mere bookkeeping is not worth a goroutine
			return
		}
		d.busy[s] = struct{}{}
		go d.serve(s)
	}
	s.queue = append(s.queue, o)
}

// serve runs a stream until it is idle.
func (d *Device) serve(s *stream) {
	for more := true; more; {
		d.step(s, &more)
	}
}

// step runs the stream's first operation, or skips it on a lost device.
func (d *Device) step(s *stream, more *bool) {
	d.mu.Lock()
	o := s.queue[0]
	begun := d.begin(&o)
	d.mu.Unlock()

	var fault error
	returned := false
	defer func() {
		*more = d.finish(s, &o, begun, fault)
		if *more && !returned {
			go d.serve(s) // a function given to Run has ended this goroutine with runtime.Goexit
		}
	}()
	if begun {
		fault = o.execute(d.lost)
	}
	returned = true
}

// begin claims the operation's memory, and reports whether it may run.
func (d *Device) begin(o *op) bool {
	if d.latch.Err() != nil {
		return false
	}
	for _, r := range o.regions {
		if r.gone {
			d.trip(fmt.Errorf("illegal address: a queued %s uses %v, which were freed or unmapped before it ran", o.code, r.extent))
			return false
		}
	}
	for _, r := range o.regions {
		r.running++
	}
	if o.regions != nil {
		d.activeOps.Add(1)
	}
	return true
}

// finish takes the operation off the queue, and reports whether another follows.
func (d *Device) finish(s *stream, o *op, begun bool, fault error) bool {
	if begun && o.regions != nil {
		d.activeOps.Done()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if begun {
		for _, r := range o.regions {
			r.running--
		}
	}
	if fault != nil {
		d.trip(fault)
	}
	s.queue[0] = op{}
	s.queue = s.queue[1:]
	s.finished++
	d.complete(o)
	if !s.idle() {
		return true
	}
	s.queue = nil
	if delete(d.busy, s); len(d.busy) == 0 && d.drained != nil {
		close(d.drained)
	}
	return false
}

// complete does the part of an operation that changes the device's own state, on a lost device too.
func (d *Device) complete(o *op) {
	switch o.code {
	case opRecord:
		o.mark.reach()
	case opPoolFree:
		d.completeFree(o.pool, o.block)
	default:
	}
}
