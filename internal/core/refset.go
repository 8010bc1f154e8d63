package core

import (
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
)

// RefSet acquires many views for one kind of access, taking no lock for those of an owner that it has met lately.
type RefSet struct {
	refs   []Ref
	recent [1 << recentBits]OwnerRange // by a hash of the entry
}

const recentBits = 6

// OwnerRange is an owner whose memory the set has acquired.
type OwnerRange struct {
	entry *entry
	gen   uint64
	Start uintptr // the address of offset 0
	end   int     // views that end by here are known to be in bounds
	Kind  driver.Kind
}

func (o *OwnerRange) owns(b *Buffer) bool {
	return b.entry == o.entry && b.gen == o.gen && b.entry != nil
}

// Covers reports whether b is a view of the owner that is known to be in bounds.
func (o *OwnerRange) Covers(b *Buffer) bool { return o.owns(b) && b.Offset()+b.size <= o.end }

// Acquire is Buffer.Acquire for the set. The result is valid until the next call.
func (set *RefSet) Acquire(s *Stream, b Buffer, access Access) (*OwnerRange, error) {
	const golden = 0x9e3779b97f4a7c15
	o := &set.recent[uint64(uintptr(unsafe.Pointer(b.entry)))*golden>>(64-recentBits)]
	if o.owns(&b) && (access == Read || !b.ReadOnly()) {
		if o.Covers(&b) {
			return o, nil
		}
		// A second view makes it worth learning the owner's whole extent.
		base, err := b.lock()
		if err != nil {
			return nil, err
		}
		if b.size > 0 {
			o.Start, o.end = base.addr(), b.entry.end
		}
		b.unlock()
		return o, nil
	}
	ref, err := b.Acquire(s, access)
	if err != nil {
		return nil, err
	}
	set.refs = append(set.refs, ref)
	*o = OwnerRange{entry: b.entry, gen: b.gen, Kind: ref.Kind}
	if b.size > 0 { // An empty view has no address to learn from.
		o.Start, o.end = ref.Addr-uintptr(b.Offset()), b.Offset()+b.size
	}
	return o, nil
}

// Release releases the refs and empties the set.
func (set *RefSet) Release() {
	for _, ref := range set.refs {
		ref.Release()
	}
	clear(set.refs)
	clear(set.recent[:])
	set.refs = set.refs[:0]
}

// Has reports whether any of the memory is of the kind.
func (set *RefSet) Has(kind driver.Kind) bool {
	return slices.ContainsFunc(set.refs, func(ref Ref) bool { return ref.Kind == kind })
}
