package core

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// SlotTable hands out fixed parts of other buffers, again and again, as owners that go stale at their Free.
//
// Each slot has a base entry that wraps its whole slab, and that collects the slot's streams, holds and refs. The buffer
// that Assign gives is a retained owner of that entry. So a slot is free from that buffer's Free on, whatever else still
// keeps it.
//
// One goroutine at a time may change a table, and any may read it.
type SlotTable struct {
	shard *shard
	slots []tableSlot // under the shard's lock
	// pastStreams is the streams of earlier owners, whose work may be unfinished. It is under that lock too.
	pastStreams  []*timeline.Timeline
	fault        error                // from Fail, for slots that are added after it; under that lock too
	reservations map[any]*reservation // by key; under that lock too

	proxy *Stream // see followInCapture
}

type tableSlot struct {
	slab, whole  Buffer
	offset, size int // in whole
	owner        Buffer
	reservation  *reservation
}

func (s *tableSlot) inUse() bool { return s.owner.entry != nil && s.owner.entry.gen == s.owner.gen }

// kept reports whether anything but its owner keeps the slot.
func (s *tableSlot) kept() bool { return s.keptBeyond(0) }

func (s *tableSlot) keptBeyond(allowed int) bool {
	others := s.whole.entry.detail.keepers - allowed
	if s.inUse() {
		others--
	}
	return others > 0 || s.whole.entry.refs > 0
}

// NewSlotTable makes an empty table for GPU memory.
func (d *Device) NewSlotTable() *SlotTable {
	return &SlotTable{shard: d.wrapped[driver.GPU].shared, reservations: map[any]*reservation{}}
}

// Add appends count slots of size bytes, a pitch apart from the start of slab. Keep slab until Clear.
func (t *SlotTable) Add(slab Buffer, count, pitch, size int) error {
	base, err := slab.lock()
	if err != nil {
		return err
	}
	all := memory{addr: base.addr(), size: base.end}
	slab.unlock()
	for i := range count {
		slot := tableSlot{slab: slab, whole: t.shard.start(nil, all), offset: slab.Offset() + i*pitch, size: size}
		t.shard.Mu.Lock()
		slot.whole.entry.detail.fault = t.fault
		t.slots = append(t.slots, slot)
		t.shard.Mu.Unlock()
	}
	return nil
}

// FirstFree is the lowest slot that is not in use and that r may have, or the number of slots. Those that are reserved for
// r come first. While kept is set, a hold, a retained owner or a call under way still reaches it.
func (t *SlotTable) FirstFree(r SlotRequest) (index int, kept bool) {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	for i := 0; r.Captured() && i < len(t.slots); i++ {
		if slot := &t.slots[i]; slot.reservation == r.reservation && !slot.inUse() {
			return i, slot.keptBeyond(slot.whole.entry.detail.graphs)
		}
	}
	for i := range t.slots {
		if slot := &t.slots[i]; slot.reservation == nil && !slot.inUse() {
			return i, slot.kept()
		}
	}
	return len(t.slots), false
}

// Follow orders r's work after every stream that has used a slot, which is free and not kept. It returns the stream on which
// to queue any other wait that must come before that work.
func (t *SlotTable) Follow(index int, r SlotRequest) (*Stream, error) {
	switch {
	case r.on != nil:
		return t.followInCapture(index, r)
	case r.Captured(): // The engine orders its launches.
		return r.stream, nil
	}
	return r.stream, t.follow(index, r.stream)
}

func (t *SlotTable) follow(index int, s *Stream) error {
	var room [4]timeline.Mark
	t.shard.Mu.Lock()
	marks := t.slots[index].whole.entry.appendMarks(room[:0])
	t.shard.Mu.Unlock()
	return s.timeline.Follow(marks)
}

// Assign makes an owner of the first size bytes of a slot, after Follow. Other streams that use it will follow r's.
func (t *SlotTable) Assign(index int, r SlotRequest, size int) Buffer {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	slot := &t.slots[index]
	base := slot.whole.entry
	if r.Captured() {
		t.reserve(slot, r)
	} else {
		t.takeOver(base, r.stream)
	}
	base.detail.keepers++

	e := t.shard.newEntry()
	e.end, e.live = slot.offset+size, true
	d := e.resetDetail()
	d.base, d.window = base, slot.offset+slot.size
	slot.owner = Buffer{entry: e, gen: e.gen, place: ownerBit | uint64(slot.offset), size: size}
	return slot.owner
}

// takeOver makes s the only user of a slot's base. The caller holds the shard's lock.
func (t *SlotTable) takeOver(base *entry, s *Stream) {
	ready := base.ready
	if base.used() || len(base.detail.uses.marks) > 0 {
		ready = s.timeline.Ticket()
	}
	if base.used() && base.stream != s {
		t.remember(base.stream.timeline)
	}
	for _, m := range base.detail.uses.marks {
		t.remember(m.Timeline)
	}
	base.takeOver(s, ready)
	base.noteMove(s)
}

// remember needs the shard's lock.
func (t *SlotTable) remember(line *timeline.Timeline) {
	if !slices.Contains(t.pastStreams, line) {
		t.pastStreams = append(slices.DeleteFunc(t.pastStreams, (*timeline.Timeline).Ended), line)
	}
}

// ViewAt is a view of size bytes at addr, anywhere in the memory that a slot's slab is part of. It counts as a view
// of the slot's present owner.
func (t *SlotTable) ViewAt(index int, addr uintptr, size int) (Buffer, error) {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	slot := &t.slots[index]
	if !slot.inUse() {
		return Buffer{}, ErrFreed
	}
	view := slot.owner
	view.place, view.size = uint64(addr-slot.whole.entry.addr()), size
	view.entry.end = max(view.entry.end, view.Offset()+size)
	return view, nil
}

// SlotCounts counts slots.
type SlotCounts struct {
	InUse int
	Kept  int // as FirstFree means it, in use or not
	Held  int // kept by a hold
}

// Counts looks at every slot.
func (t *SlotTable) Counts() (c SlotCounts) {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	for i := range t.slots {
		slot := &t.slots[i]
		if slot.inUse() {
			c.InUse++
		}
		if slot.kept() {
			c.Kept++
		}
		if slot.whole.entry.detail.holds > 0 {
			c.Held++
		}
	}
	return c
}

// Fail marks every stream that has used a slot, or that uses one later.
func (t *SlotTable) Fail(cause error) {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	t.fault = cmp.Or(t.fault, cause)
	for _, line := range t.pastStreams {
		line.Fail(cause)
	}
	for i := range t.slots {
		t.slots[i].whole.entry.fail(cause)
	}
}

// Clear ends its owners, and reports how many there were. Each slab takes over its slots' streams, so that its own
// release follows their work.
func (t *SlotTable) Clear() (inUse int) {
	t.shard.Mu.Lock()
	slots := t.slots
	t.slots, t.pastStreams = nil, nil
	t.shard.Mu.Unlock()
	_ = t.proxy.Close() // If that fails, the device closes it.
	for _, slot := range slots {
		if !slot.owner.IsZero() && slot.owner.Free() == nil {
			inUse++
		}
		t.shard.Mu.Lock()
		kept, marks := slot.kept(), slot.whole.entry.appendMarks(nil)
		t.shard.Mu.Unlock()
		slot.slab.inherit(marks)
		if kept {
			slot.keepSlab()
		}
		_ = slot.whole.Free() // Only a device that has closed refuses.
	}
	return inUse
}

// keepSlab makes the slab outlive whatever still keeps the slot.
func (s *tableSlot) keepSlab() {
	if slab, err := s.slab.Retain(); err == nil {
		s.whole.entry.shard.Mu.Lock()
		defer s.whole.unlock()
		s.whole.entry.detail.memory.release = func() error { _ = slab.Free(); return nil }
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
		d.uses.note(mark.Timeline, mark.Ticket)
	}
}
