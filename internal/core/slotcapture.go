package core

import (
	"fmt"
	"slices"
)

// A slot that is acquired inside a capture is written by every launch, so it is reserved: only captures of the same graph
// pool get it again, until all their graphs have closed. An engine's graphs are never seen to close, so theirs stay reserved.

// SlotRequest is an acquire under way, which lasts until End.
type SlotRequest struct {
	stream      *Stream
	on          *branch      // nil in an engine's capture too
	reservation *reservation // nil outside a capture
}

// reservation is the claim of some graphs on slots.
type reservation struct {
	table  *SlotTable
	key    any // a *GraphPool, or an engine's number
	graphs int // under the shard's lock
}

// capturedSlot is the latest acquire of a reserved slot. It is under the shard's lock.
type capturedSlot struct {
	order *launchOrder
	users []*branch // the acquirer first
	ready uint64    // the acquirer's ticket from which other branches may use the slot
}

// Request starts an acquire for s.
func (t *SlotTable) Request(s *Stream) (SlotRequest, error) {
	on, err := s.beginCall()
	if err != nil {
		return SlotRequest{}, err
	}
	r := SlotRequest{stream: s, on: on}
	switch key := s.captureKey.Load(); {
	case on != nil:
		r.reservation = t.reservationOf(on.graph.pool)
		on.graph.KeepResident(r.reservation)
	case !s.inEngineCapture():
	case key != 0:
		r.reservation = t.reservationOf(key)
	default:
		s.EndCall()
		return SlotRequest{}, fmt.Errorf("%w, and an acquire there needs a key that names the graphs which may share the buffer", ErrCapturing)
	}
	return r, nil
}

// End does nothing for the zero value.
func (r SlotRequest) End() {
	if r.stream != nil {
		r.stream.EndCall()
	}
}

// Captured reports whether the buffer is for a graph.
func (r SlotRequest) Captured() bool { return r.reservation != nil }

func (t *SlotTable) reservationOf(key any) *reservation {
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	if t.reservations[key] == nil {
		t.reservations[key] = &reservation{table: t, key: key}
	}
	return t.reservations[key]
}

func (r *reservation) Retain() {
	r.table.shard.Mu.Lock()
	defer r.table.shard.Mu.Unlock()
	r.graphs++
}

func (r *reservation) Release() {
	t := r.table
	t.shard.Mu.Lock()
	defer t.shard.Mu.Unlock()
	if r.graphs--; r.graphs > 0 {
		return
	}
	delete(t.reservations, r.key)
	for i := range t.slots {
		if slot := &t.slots[i]; slot.reservation == r {
			slot.reservation, slot.whole.entry.detail.slot = nil, nil
		}
	}
}

func (*reservation) NoteLaunch(*Stream) {}

// followInCapture is Follow for a request of our own capture. A graph cannot wait for work outside it, so a new slot's earlier
// users are followed by another stream, which launches then follow like any buffer's.
func (t *SlotTable) followInCapture(index int, r SlotRequest) (follower *Stream, err error) {
	t.shard.Mu.Lock()
	slot := &t.slots[index]
	reserved := slot.reservation != nil
	var users []*branch
	if earlier := slot.whole.entry.detail.slot; earlier != nil && earlier.users[0].graph == r.on.graph {
		users = slices.Clone(earlier.users)
	}
	t.shard.Mu.Unlock()
	if reserved {
		for _, user := range users {
			if err := r.on.followAs(user, user.ticket(), true); err != nil {
				return nil, err
			}
		}
		return r.stream, nil
	}
	if t.proxy == nil {
		if t.proxy, err = r.stream.dev.NewStream(0); err != nil {
			return nil, err
		}
	}
	return t.proxy, t.follow(index, t.proxy)
}

// reserve is the captured half of Assign. The caller holds the shard's lock.
func (t *SlotTable) reserve(slot *tableSlot, r SlotRequest) {
	if r.on != nil {
		d := slot.whole.entry.detail
		if slot.reservation == nil {
			t.takeOver(slot.whole.entry, t.proxy)
		}
		c := &capturedSlot{order: r.on.graph.pool.order, users: []*branch{r.on}}
		if d.slot != nil && d.slot.users[0].graph == r.on.graph {
			c.ready = r.on.ticket()
		}
		d.slot = c
	}
	slot.reservation = r.reservation
}

// noteSlotUse returns what a branch must follow before it uses a base. The caller holds the lock.
func (e *entry) noteSlotUse(b *branch) (acquirer *branch, ready uint64) {
	if e.plain || e.detail.slot == nil || e.detail.slot.users[0].graph != b.graph {
		return b, 0
	}
	c := e.detail.slot
	if !slices.Contains(c.users, b) {
		c.users = append(c.users, b)
	}
	return c.users[0], c.ready
}
