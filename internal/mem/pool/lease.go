package pool

import (
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// This file moves blocks between the shared arena and the others. The caller of each method has called lockBoth.

// A lease for small blocks is as large as the arena's earlier ones together, within these bounds.
const (
	firstLease   = 64 * bytesize.KiB
	largestLease = 2 * bytesize.MiB
)

// leasedStamp is the stamp of a block of the shared arena that another arena holds.
const leasedStamp = math.MaxUint64

func isLeased(b *tlsf.Block) bool { return b.Stamp == leasedStamp }

// lease is a block of the shared arena, as a range in another arena's heap. Neighbours are always joined.
type lease struct {
	tlsf.Range
	block *tlsf.Block
	from  Class // the heap that block is in
}

// addLease makes a taken block of the shared arena a taken block of a's, with the same stamp.
func (a *Arena) addLease(class, from Class, b *tlsf.Block) *tlsf.Block {
	h, shared := a.heap(class), a.pool.shared.heaps[from]
	l := &lease{h.AddRange(b.Addr, b.Size, b.Backed), b, from}
	taken := l.First
	taken.Stamp, b.Stamp = b.Stamp, leasedStamp
	h.leased += b.Size
	if right, ok := h.leases.Get(b.End()); ok && right.block == b.Right() {
		h.leases.Delete(b.End())
		shared.Merge(b)
		l.Range = h.Join(l.Range, right.Range)
	}
	if left := h.leaseAt(b.Addr - 1); left != nil && left.block == b.Left() {
		shared.Merge(left.block)
		left.Range = h.Join(left.Range, l.Range)
	} else {
		h.leases.Set(b.Addr, l)
	}
	a.noteLeases()
	if a.holder != nil {
		a.pool.holders.MoveToFront(a.holder)
	}
	return taken
}

// leaseAt is the last lease that starts at or below addr, or nil.
func (h *heap) leaseAt(addr uintptr) (found *lease) {
	h.leases.Descend(addr, func(_ uintptr, l *lease) bool {
		found = l
		return false
	})
	return found
}

// leaseFree adds the first size bytes of a free block of the shared arena to a's free blocks. No hazard keeps a's
// stream from them.
func (a *Arena) leaseFree(class, from Class, b *tlsf.Block, size int) {
	shared := a.pool.shared
	own := shared.takeFront(shared.heaps[from], b, size, a.stream)
	b = a.addLease(class, from, b)
	if b.Stamp != 0 {
		a.heaps[class].noteStamp(a.stream, b.Stamp, own.from, own.to)
	}
	a.heaps[class].Release(b)
}

// leaseSmall is addLease for a small block that has just been taken. It also leases some of the free block after it,
// for later requests.
func (a *Arena) leaseSmall(from Class, b *tlsf.Block, grown bool) *tlsf.Block {
	p, next := a.pool, b.Right()
	wanted := min(max(a.held(small), firstLease), largestLease) - b.Size
	taken := a.addLease(small, from, b)
	if next == nil || !next.IsFree() || p.scarce.Load() > 0 {
		return taken
	}
	size := min(wanted, next.Backed)
	// The stream that made the pool grow gets all the addresses that have no pages yet. A lone stream's heap is then
	// one range from the start, so work that repeats is placed the same each time, and needs no more the second time.
	unmapped := grown && from == small && a.role == roleStream && next.Right() == nil && next.Backed < next.Size
	if unmapped {
		size = next.Size
	}
	if z := p.shared.hazards.blocker(next, size, a.stream); z != nil {
		size, unmapped = int(z.from-next.Addr), false
	}
	if size > 0 {
		a.leaseFree(small, from, next, size)
	}
	if unmapped {
		p.frontier = a
	}
	return taken
}

// held is the bytes of a class that the arena has leased, without the addresses at the end that have no pages.
func (a *Arena) held(class Class) int {
	h := a.heaps[class]
	if h == nil {
		return 0
	}
	if _, l, ok := h.leases.Max(); ok && l.Last().IsFree() {
		return h.leased - (l.Last().Size - l.Last().Backed)
	}
	return h.leased
}

// giveBack returns one of a's free blocks to the shared arena, with its hazards.
func (a *Arena) giveBack(h *heap, b *tlsf.Block) {
	var list hazardList
	for z := range a.hazardsOf(h, b) {
		list = a.pool.shared.hazards.concat(list, a.pool.shared.hazards.single(z))
	}
	l := h.leaseAt(b.Addr)
	shared, block, backed := a.pool.shared.heaps[l.from], l.block, b.Backed
	addr, size := b.Addr, b.Size
	left, right := h.Cut(l.Range, b)
	if left.First != nil {
		l.Range, block = left, shared.Split(block, int(addr-block.Addr))
	} else {
		h.leases.Delete(addr)
	}
	if right.First != nil {
		h.leases.Set(right.First.Addr, &lease{right, shared.Split(block, size), l.from})
	}
	h.leased -= size
	block.Backed = backed
	a.pool.shared.putShared(shared, block, list)
	a.noteLeases()
}

// giveBackAll returns the free blocks of a class that have at least least bytes, and that choose picks.
func (a *Arena) giveBackAll(class Class, least int, choose func(*heap, *tlsf.Block) bool) (some bool) {
	h := a.heaps[class]
	if h == nil {
		return false
	}
	var room [16]*tlsf.Block
	for _, b := range slices.AppendSeq(room[:0], h.FreeBlocks(least)) {
		if choose(h, b) {
			a.giveBack(h, b)
			some = true
		}
	}
	return some
}

func every(*heap, *tlsf.Block) bool { return true }

// giveBackEverything returns all the free blocks.
func (a *Arena) giveBackEverything() {
	a.giveBackAll(large, tlsf.Unit, every)
	a.giveBackAll(small, tlsf.Unit, every)
}

// noteLeases keeps the pool's list of the arenas that others can take memory from.
func (a *Arena) noteLeases() {
	holds := func(class Class) bool { return a.heaps[class] != nil && a.heaps[class].leased > 0 }
	if a.cacheLarge.Load() != holds(large) {
		a.cacheLarge.Store(holds(large))
	}
	switch listed := a.role == roleStream && (holds(large) || holds(small)); {
	case listed && a.holder == nil:
		a.holder = a.pool.holders.PushFront(a)
	case !listed && a.holder != nil:
		a.pool.holders.Remove(a.holder)
		a.holder = nil
	}
}

// HasLeases reports whether any of the arena's pieces is taken or pending, or it has free blocks. The caller holds Mu.
func (a *Arena) HasLeases() bool { return a.holder != nil || a.role == roleGraph }
