package transfer

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const (
	alignment = 64
	// slabSlots is how many slots are pinned together.
	slabSlots = 2
	// slotCopies bounds the queued copies that share a slot, and so those on a stalled stream: a full driver queue
	// would block its caller beyond the reach of a context.
	slotCopies = 16
)

// ring is a pool of pinned staging memory, in slots of one size.
//
// A slot belongs to one stream at a time, whose small pieces follow each other in it, and is free again once its mark
// is reached. A stream that can get no slot waits for its own oldest. One that has none waits until it has caught up
// with its work and then takes a single slot from the reserve, which stalled streams therefore cannot use up. Nobody waits
// for a slot that is lent to a reader.
type ring struct {
	memory  *pinnedMemory
	cfg     *Config
	slabs   []slab
	polling atomic.Bool

	mu       sync.Mutex
	slots    []slot        // the reserve is last
	released chan struct{} // closed when a buffer is released; nil while nobody waits for that
}

type slab struct {
	mu   sync.Mutex
	addr uintptr
}

// slot is guarded by ring.mu, except that the goroutine that has acquired it may use every field but owner, acquired
// and lent without the lock.
type slot struct {
	owner    *timeline.Timeline
	acquired bool
	lent     bool // a user's reader is filling it
	index    int
	reserve  bool
	addr     uintptr // 0 until its first use, and after a trim
	ticket   uint64  // the owner's, after the last copy that was queued
	used     int
	copies   int
}

func (s *slot) mark() timeline.Mark { return timeline.Mark{Timeline: s.owner, Ticket: s.ticket} }

func (s *slot) free() bool { return !s.acquired && s.mark().Known() }

// stagingBuffer is part of a slot, held from acquire until release.
type stagingBuffer struct {
	slot *slot
	addr uintptr
	size int
}

func (buf stagingBuffer) bytes() []byte { return driver.Bytes(buf.addr, buf.size) }

// noteCopy keeps the slot from reuse until the copy that was just queued has finished. Call it after a failed copy too,
// which may have been queued in part.
func (buf stagingBuffer) noteCopy() timeline.Mark {
	buf.slot.ticket = buf.slot.owner.Ticket()
	buf.slot.copies++
	return buf.slot.mark()
}

func (r *ring) init(memory *pinnedMemory, cfg *Config) {
	r.memory, r.cfg = memory, cfg
	r.slots, r.slabs = make([]slot, cfg.Slots), make([]slab, (cfg.Slots+slabSlots-1)/slabSlots)
	for i := range r.slots {
		r.slots[i] = slot{index: i, reserve: i >= cfg.Slots-cfg.Reserve}
	}
}

// acquire waits for size bytes, at most a slot's, for a copy on line.
func (r *ring) acquire(ctx context.Context, line *timeline.Timeline, size int) (stagingBuffer, error) {
	s, err := r.acquireSlot(ctx, line, size)
	if err != nil {
		return stagingBuffer{}, err
	}
	return r.suballocate(s, size)
}

// tryAcquire is acquire, but returns the zero buffer rather than wait.
func (r *ring) tryAcquire(line *timeline.Timeline, size int) (stagingBuffer, error) {
	if s, _ := r.findSlot(line, size, ordinarySlots); s != nil {
		return r.suballocate(s, size)
	}
	return stagingBuffer{}, nil
}

// suballocate takes the next size bytes of an acquired slot, and pins its memory if this is its first use.
func (r *ring) suballocate(s *slot, size int) (stagingBuffer, error) {
	if s.addr == 0 {
		if err := r.allocate(s); err != nil {
			r.release(stagingBuffer{slot: s})
			return stagingBuffer{}, err
		}
	}
	buf := stagingBuffer{s, s.addr + uintptr(s.used), size}
	s.used += bytesize.RoundUp(size, alignment)
	return buf, nil
}

func (r *ring) release(buf stagingBuffer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	buf.slot.acquired, buf.slot.lent = false, false
	r.wakeWaiters()
}

// wakeWaiters needs r.mu.
func (r *ring) wakeWaiters() {
	if r.released != nil {
		close(r.released)
		r.released = nil
	}
}

func (r *ring) allocate(s *slot) error {
	slab := &r.slabs[s.index/slabSlots]
	slab.mu.Lock()
	defer slab.mu.Unlock()
	if slab.addr == 0 {
		addr, err := r.memory.alloc(r.slabSize())
		if err != nil {
			return err
		}
		hostmem.PreferHugePages(addr, r.slabSize()) // for direct reads on the host device; a GPU's pinned memory has its pages already
		slab.addr = addr
	}
	s.addr = slab.addr + uintptr(s.index%slabSlots*r.cfg.SlotSize)
	return nil
}

func (r *ring) slabSize() int { return slabSlots * r.cfg.SlotSize }

// marks lists the work that slots are waiting for.
func (r *ring) marks() (marks []timeline.Mark) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.slots {
		if s := &r.slots[i]; !s.acquired && !s.free() {
			marks = append(marks, s.mark())
		}
	}
	return marks
}

// takeMemory empties the slabs whose slots are all free or, if all is set, every one, and returns their memory.
func (r *ring) takeMemory(all bool) (blocks []block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.slabs {
		slots := r.slots[i*slabSlots : min((i+1)*slabSlots, len(r.slots))]
		idle := true
		for j := range slots {
			idle = idle && slots[j].free()
		}
		// Only the holder of one of its slots takes a slab's lock, so an idle slab needs none.
		if slab := &r.slabs[i]; (idle || all) && slab.addr != 0 {
			blocks, slab.addr = append(blocks, block{slab.addr, r.slabSize()}), 0
			for j := range slots {
				slots[j].addr = 0
			}
		}
	}
	return blocks
}
