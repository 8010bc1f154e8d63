package core

import (
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
)

// pinSet pins many views for one kind of access, taking no lock for those of an owner that it has met lately.
type pinSet struct {
	pins   []Pin
	recent [1 << recentBits]pinnedOwner // by a hash of the record
}

const recentBits = 6

// pinnedOwner is an owner whose memory is pinned.
type pinnedOwner struct {
	rec   *record
	gen   uint64
	start uintptr // the address of offset 0
	end   int     // views that end by here are known to be in bounds
	kind  driver.Kind
}

func (o *pinnedOwner) owns(b *Buffer) bool { return b.rec == o.rec && b.gen == o.gen && b.rec != nil }

func (o *pinnedOwner) covers(b *Buffer) bool { return o.owns(b) && b.Offset()+b.size <= o.end }

// pin checks and pins b. The result is valid until the next call.
func (p *pinSet) pin(s *Stream, b Buffer, access Access) (*pinnedOwner, error) {
	const golden = 0x9e3779b97f4a7c15
	o := &p.recent[uint64(uintptr(unsafe.Pointer(b.rec)))*golden>>(64-recentBits)]
	if o.owns(&b) && (access == Read || !b.ReadOnly()) {
		if o.covers(&b) {
			return o, nil
		}
		// A second view makes it worth learning the owner's whole extent.
		base, err := b.lock()
		if err != nil {
			return nil, err
		}
		if b.size > 0 {
			o.start, o.end = base.addr(), b.rec.end
		}
		b.unlock()
		return o, nil
	}
	pin, err := b.Pin(s, access)
	if err != nil {
		return nil, err
	}
	p.pins = append(p.pins, pin)
	*o = pinnedOwner{rec: b.rec, gen: b.gen, kind: pin.Kind}
	if b.size > 0 { // An empty view has no address to learn from.
		o.start, o.end = pin.Addr-uintptr(b.Offset()), b.Offset()+b.size
	}
	return o, nil
}

// done ends the pins and empties the set.
func (p *pinSet) done() {
	for _, pin := range p.pins {
		pin.Done()
	}
	clear(p.pins)
	clear(p.recent[:])
	p.pins = p.pins[:0]
}
