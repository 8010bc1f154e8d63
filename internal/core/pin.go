package core

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Access is what an operation does to a buffer.
type Access uint8

// The kinds of access.
const (
	Read Access = iota
	Write
)

// Pin keeps a buffer's memory from being released or moved while work on it is being queued.
type Pin struct {
	Addr uintptr // 0 for an empty buffer
	Size int
	Kind driver.Kind

	base   *record
	stream *Stream // whose call it counts as; may be nil
}

// Pin checks b, notes that s uses it, and orders s after whatever made the memory usable. On a capturing stream the
// graph keeps the memory, and does both at each launch. Call Done once the work is queued, and do not call Pin
// between a timeline's Enter and Exit.
func (b Buffer) Pin(s *Stream, access Access) (Pin, error) {
	if err := b.checkStream(s); err != nil {
		return Pin{}, err
	}
	graph, err := s.beginCall()
	if err != nil {
		return Pin{}, err
	}
	base, err := b.lockFor(access)
	if err != nil {
		s.endCall()
		return Pin{}, err
	}
	base.pins++
	pin := Pin{Addr: b.addrIn(base), Size: b.size, Kind: b.Kind(), base: base, stream: s}
	var ready timeline.Mark
	if graph == nil || graph.foreign { // Another library may run some of the work that it was to capture.
		ready = base.noteUse(s)
	}
	if s.order != nil && graph == nil {
		s.order.Use(base.history())
	}
	b.unlock()
	if graph != nil {
		err = graph.keep(base)
	} else {
		err = ready.Precede(s.line) // The block's last user may still be queued on the stream that allocated it.
	}
	if err != nil {
		pin.Done()
		return Pin{}, err
	}
	return pin, nil
}

func (b Buffer) lockFor(access Access) (base *record, err error) {
	if base, err = b.lockAwake(); err == nil && access == Write && b.ReadOnly() {
		b.unlock()
		return nil, ErrReadOnly
	}
	return base, err
}

func (b Buffer) checkStream(s *Stream) error {
	if err := s.Check(); err != nil {
		return err
	}
	if b.rec != nil && b.rec.shard.alloc.dev != s.dev {
		return errOtherDevice("buffer", b.rec.shard.alloc.dev, s.dev)
	}
	return nil
}

// Done ends the pin. A Free that came in the meantime takes effect now.
func (p Pin) Done() {
	if p.stream != nil {
		p.stream.endCall()
	}
	p.base.shard.Mu.Lock()
	p.base.pins--
	p.base.unlockAndReap()
}

// Bytes is the memory, for a caller that knows that the CPU may touch it.
func (p Pin) Bytes() []byte { return driver.Bytes(p.Addr, p.Size) }

// Ptr is b's address, for use on s.
func (b Buffer) Ptr(s *Stream) (uintptr, error) {
	pin, err := b.Pin(s, Read)
	if err != nil {
		return 0, err
	}
	pin.Done()
	return pin.Addr, nil
}
