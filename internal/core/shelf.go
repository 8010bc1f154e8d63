package core

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Shelf lends fixed parts of other buffers, again and again, as owners that go stale at their Free.
//
// Each slot is a wrapped record of its whole slab, which collects the slot's streams, holds and pins. A loan is a
// retained owner of that record. So a slot is vacant from the loan's Free on, whatever else still keeps it.
//
// One goroutine at a time may change a shelf, and any may read it.
type Shelf struct {
	shard *shard
	slots []shelfSlot // under the shard's lock
	// former is the streams of earlier loans, whose work may be unfinished. It is under that lock too.
	former []*timeline.Timeline
	fault  error // from Fail, for slots that are added after it; under that lock too
}

type shelfSlot struct {
	slab, whole  Buffer
	offset, size int // in whole
	loan         Buffer
}

func (s *shelfSlot) lent() bool { return s.loan.rec != nil && s.loan.rec.gen == s.loan.gen }

// kept reports whether anything but the loan keeps the slot.
func (s *shelfSlot) kept() bool {
	others := s.whole.rec.detail.keepers
	if s.lent() {
		others--
	}
	return others > 0 || s.whole.rec.pins > 0
}

// NewShelf makes an empty shelf for GPU memory.
func (d *Device) NewShelf() *Shelf { return &Shelf{shard: d.borrowed[driver.GPU].shared} }

// Add appends count slots of size bytes, a pitch apart from the start of slab. Keep slab until Clear.
func (sh *Shelf) Add(slab Buffer, count, pitch, size int) error {
	base, err := slab.lock()
	if err != nil {
		return err
	}
	all := memory{addr: base.addr(), size: base.end}
	slab.unlock()
	for i := range count {
		slot := shelfSlot{slab: slab, whole: sh.shard.start(nil, all), offset: slab.Offset() + i*pitch, size: size}
		sh.shard.Mu.Lock()
		slot.whole.rec.detail.fault = sh.fault
		sh.slots = append(sh.slots, slot)
		sh.shard.Mu.Unlock()
	}
	return nil
}

// FirstVacant is the lowest slot that is not lent, or the number of slots. While kept is set, a hold, a retained
// owner or a call under way still reaches it.
func (sh *Shelf) FirstVacant() (index int, kept bool) {
	sh.shard.Mu.Lock()
	defer sh.shard.Mu.Unlock()
	for i := range sh.slots {
		if slot := &sh.slots[i]; !slot.lent() {
			return i, slot.kept()
		}
	}
	return len(sh.slots), false
}

// CheckBorrower refuses a stream that is capturing, since a graph cannot wait for a slot's earlier users.
func (sh *Shelf) CheckBorrower(s *Stream) error {
	err := s.beginLiveCall("an acquire")
	if err == nil {
		s.endCall()
	}
	return err
}

// Follow orders s after every stream that has used a slot, which is vacant and not kept.
func (sh *Shelf) Follow(index int, s *Stream) error {
	var room [4]timeline.Mark
	sh.shard.Mu.Lock()
	marks := sh.slots[index].whole.rec.appendMarks(room[:0])
	sh.shard.Mu.Unlock()
	for _, mark := range marks {
		if err := mark.Precede(s.line); err != nil {
			return err
		}
	}
	return nil
}

// Lend makes an owner of the first size bytes of a slot, after Follow. Other streams that use it will follow s.
func (sh *Shelf) Lend(index int, s *Stream, size int) Buffer {
	sh.shard.Mu.Lock()
	defer sh.shard.Mu.Unlock()
	slot := &sh.slots[index]
	base := slot.whole.rec
	if base.used {
		base.ready = s.line.Ticket()
		if base.stream != s {
			sh.remember(base.stream.line)
		}
	}
	for _, line := range base.detail.uses {
		sh.remember(line)
	}
	base.stream, base.used, base.detail.uses = s, true, base.detail.uses[:0]
	base.detail.keepers++
	base.noteMove(s)

	r := sh.shard.newRecord()
	r.end, r.live = slot.offset+size, true
	d := r.resetDetail()
	d.base, d.window = base, slot.offset+slot.size
	slot.loan = Buffer{rec: r, gen: r.gen, place: ownerBit | uint64(slot.offset), size: size}
	return slot.loan
}

// remember needs the shard's lock.
func (sh *Shelf) remember(line *timeline.Timeline) {
	if !slices.Contains(sh.former, line) {
		sh.former = append(slices.DeleteFunc(sh.former, (*timeline.Timeline).Ended), line)
	}
}

// Beside is a view of size bytes at addr, anywhere in the memory that a slot's slab is part of. It counts as a view
// of the slot's present loan.
func (sh *Shelf) Beside(index int, addr uintptr, size int) (Buffer, error) {
	sh.shard.Mu.Lock()
	defer sh.shard.Mu.Unlock()
	slot := &sh.slots[index]
	if !slot.lent() {
		return Buffer{}, ErrFreed
	}
	view := slot.loan
	view.place, view.size = uint64(addr-slot.whole.rec.addr()), size
	view.rec.end = max(view.rec.end, view.Offset()+size)
	return view, nil
}

// ShelfCounts counts slots.
type ShelfCounts struct {
	Lent int
	Kept int // as FirstVacant means it, lent or not
	Held int // kept by a hold
}

// Counts looks at every slot.
func (sh *Shelf) Counts() (c ShelfCounts) {
	sh.shard.Mu.Lock()
	defer sh.shard.Mu.Unlock()
	for i := range sh.slots {
		slot := &sh.slots[i]
		if slot.lent() {
			c.Lent++
		}
		if slot.kept() {
			c.Kept++
		}
		if slot.whole.rec.detail.holds > 0 {
			c.Held++
		}
	}
	return c
}

// Fail marks every stream that has used a slot, or that uses one later.
func (sh *Shelf) Fail(cause error) {
	sh.shard.Mu.Lock()
	defer sh.shard.Mu.Unlock()
	sh.fault = cmp.Or(sh.fault, cause)
	for _, line := range sh.former {
		line.Fail(cause)
	}
	for i := range sh.slots {
		sh.slots[i].whole.rec.fail(cause)
	}
}

// Clear ends the loans, and reports how many there were. Each slab takes over its slots' streams, so that its own
// release follows their work.
func (sh *Shelf) Clear() (lent int) {
	sh.shard.Mu.Lock()
	slots := sh.slots
	sh.slots, sh.former = nil, nil
	sh.shard.Mu.Unlock()
	for _, slot := range slots {
		if !slot.loan.IsZero() && slot.loan.Free() == nil {
			lent++
		}
		sh.shard.Mu.Lock()
		kept, marks := slot.kept(), slot.whole.rec.appendMarks(nil)
		sh.shard.Mu.Unlock()
		slot.slab.inherit(marks)
		if kept {
			slot.keepSlab()
		}
		_ = slot.whole.Free() // Only a device that has closed refuses.
	}
	return lent
}

// keepSlab makes the slab outlive whatever still keeps the slot.
func (s *shelfSlot) keepSlab() {
	if slab, err := s.slab.Retain(); err == nil {
		s.whole.rec.shard.Mu.Lock()
		defer s.whole.unlock()
		s.whole.rec.detail.memory.release = func() error { _ = slab.Free(); return nil }
	}
}

// inherit notes the streams of the marks as users of b.
func (b Buffer) inherit(marks []timeline.Mark) {
	base, err := b.lockOwner()
	if err != nil {
		return
	}
	defer b.unlock()
	d := base.expand()
	for _, mark := range marks {
		if !slices.Contains(d.uses, mark.Timeline) {
			d.uses = append(d.uses, mark.Timeline)
		}
	}
}
