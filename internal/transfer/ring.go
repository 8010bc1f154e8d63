package transfer

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
)

const (
	alignment = 64
	// slabSlots is how many slots are pinned together.
	slabSlots = 2
	// slotCopies bounds the queued copies that share a slot, and so those on a stalled stream: a full driver queue
	// would block its caller beyond the reach of a context.
	slotCopies = 16
)

// ring lends out staging memory.
//
// A slot belongs to one stream at a time, whose small pieces follow each other in it, and is free again once its mark
// is reached. A stream that can get no slot waits for its own oldest. One that has none waits until it has caught up
// with its work and then takes a single slot from the reserve, which stalled streams therefore cannot use up.
type ring struct {
	drv     driver.Device
	cfg     *Config
	slabs   []slab
	bytes   atomic.Int64
	polling atomic.Bool

	mu       sync.Mutex
	slots    []slot        // the reserve is last
	returned chan struct{} // closed when a lease ends; nil while nobody waits for that
}

type slab struct {
	mu   sync.Mutex
	addr uintptr
}

// slot is guarded by ring.mu, except that while it is lent all but owner and lent are the borrower's.
type slot struct {
	owner   *timeline.Timeline
	lent    bool
	index   int
	reserve bool
	addr    uintptr // 0 until its first use
	ticket  uint64  // the owner's, after the last copy that was queued
	used    int
	copies  int
}

func (s *slot) mark() timeline.Mark { return timeline.Mark{Timeline: s.owner, Ticket: s.ticket} }

func (s *slot) free() bool { return !s.lent && s.mark().Known() }

// lease is part of a slot, from take until giveBack.
type lease struct {
	slot *slot
	addr uintptr
	size int
}

func (l lease) bytes() []byte { return driver.Bytes(l.addr, l.size) }

// noteCopy follows each copy that is queued on the lease, even one that failed, which may have been queued in part.
func (l lease) noteCopy() timeline.Mark {
	l.slot.ticket = l.slot.owner.Ticket()
	l.slot.copies++
	return l.slot.mark()
}

func (r *ring) init(drv driver.Device, cfg *Config) {
	r.drv, r.cfg = drv, cfg
	r.slots, r.slabs = make([]slot, cfg.Slots), make([]slab, (cfg.Slots+slabSlots-1)/slabSlots)
	for i := range r.slots {
		r.slots[i] = slot{index: i, reserve: i >= cfg.Slots-cfg.Reserve}
	}
}

// take lends size bytes, at most a slot's, for a copy on line.
func (r *ring) take(ctx context.Context, line *timeline.Timeline, size int) (lease, error) {
	s, err := r.claim(ctx, line, size)
	if err != nil {
		return lease{}, err
	}
	return r.lend(s, size)
}

// takeIfFree is take, but returns the zero lease rather than wait.
func (r *ring) takeIfFree(line *timeline.Timeline, size int) (lease, error) {
	if s, _ := r.search(line, size, unallocated); s != nil {
		return r.lend(s, size)
	}
	return lease{}, nil
}

func (r *ring) lend(s *slot, size int) (lease, error) {
	if s.addr == 0 {
		if err := r.allocate(s); err != nil {
			r.giveBack(lease{slot: s})
			return lease{}, fmt.Errorf("pinned staging memory: %w", err)
		}
	}
	l := lease{s, s.addr + uintptr(s.used), size}
	s.used += bytesize.RoundUp(size, alignment)
	return l, nil
}

func (r *ring) giveBack(l lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l.slot.lent = false
	if r.returned != nil {
		close(r.returned)
		r.returned = nil
	}
}

func (r *ring) allocate(s *slot) error {
	slab := &r.slabs[s.index/slabSlots]
	slab.mu.Lock()
	defer slab.mu.Unlock()
	if slab.addr == 0 {
		addr, err := r.drv.Alloc(driver.Pinned, r.slabSize())
		if err != nil {
			return err
		}
		slab.addr = addr
		r.bytes.Add(int64(r.slabSize()))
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
		if s := &r.slots[i]; !s.lent && !s.free() {
			marks = append(marks, s.mark())
		}
	}
	return marks
}

func (r *ring) close(releases *backlog.Backlog) {
	for i := range r.slabs {
		if addr := r.slabs[i].addr; addr != 0 {
			r.slabs[i].addr = 0
			r.bytes.Add(-int64(r.slabSize()))
			releases.Do(func() error { return r.drv.Free(driver.Pinned, addr, r.slabSize()) })
		}
	}
}
