package transfer

import "github.com/gpumem/gpumem/internal/format/bytesize"

// lend lets a user's reader fill buf, which it may never finish doing. Readers get none of the reserve, and only so much
// of the ring and of one stream's share that other transfers can do without it. If lend refuses, it has released buf.
func (r *ring) lend(buf stagingBuffer) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.wakeWaiters() // Those who wait for this slot must stop counting on it.
	all, own := 0, 0
	for i := range r.slots {
		if s := &r.slots[i]; s.lent {
			if all++; s.owner == buf.slot.owner {
				own++
			}
		}
	}
	s := buf.slot
	if s.lent = !s.reserve && all < r.cfg.ReadSlots && own < r.cfg.StreamReadSlots; !s.lent {
		s.used -= bytesize.RoundUp(buf.size, alignment)
		s.acquired = false
	}
	return s.lent
}
