package pool

import (
	"iter"
	"slices"
	"sort"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// This file has the methods of the shared arena. The caller of each holds its Mu.

// region is addresses that the pool owns.
type region struct {
	tlsf.Range // empty in a span
	addr       uintptr
	size       int

	slots []slot // paged: the page table, up to the highest page that is mapped; under Pool.mu

	release  func() error         // chunked: gives the memory back to the Source
	reserved bool                 // chunked: the user asked for it ahead of need
	retired  map[*tlsf.Block]bool // chunked: taken, and never handed out; under Pool.mu
}

// TakeShared is Take for a large block of the shared arena, for use on stream.
func (a *Arena) TakeShared(size int, stream *timeline.Timeline) (*tlsf.Block, Class) {
	if a.pending.bytes != 0 {
		a.collect()
	}
	a.takes++
	h := a.heaps[large]
	if h == nil {
		return nil, 0
	}
	b := h.Find(size)
	switch {
	case b == nil || b.Backed < size:
		return nil, 0
	case b.Stamp == 0:
		h.Take(b, size)
	case a.hazards.blocker(b, size, stream) != nil:
		return nil, 0
	default:
		a.takeFront(h, b, size, stream)
	}
	return b, large
}

// takeFront takes the first size bytes of a free block, from which no hazard keeps stream. The block is stamped with
// the hazard that the stream had there, which is returned too.
func (a *Arena) takeFront(h *heap, b *tlsf.Block, size int, stream *timeline.Timeline) (own hazard) {
	b.Stamp, own = a.hazards.dropBelow(b.Stamp, b.Addr+uintptr(size), stream)
	h.Take(b, size)
	b.Stamp = own.mark.Ticket
	return own
}

// takeAt is takeFront from any address of a free block.
func (a *Arena) takeAt(h *heap, b *tlsf.Block, addr uintptr, size int, stream *timeline.Timeline) *tlsf.Block {
	if addr == b.Addr {
		a.takeFront(h, b, size, stream)
		return b
	}
	var below hazardList
	below, b.Stamp = a.hazards.splitAt(b.Stamp, addr)
	h.Take(b, int(addr-b.Addr))
	taken := b.Right()
	a.takeFront(h, taken, size, stream)
	b.Stamp = below
	h.Release(b)
	return taken
}

// putShared frees a taken block, with its hazards.
func (a *Arena) putShared(h *heap, b *tlsf.Block, list hazardList) {
	if a.hazards.all == nil { // No block has a list, and so every stamp of a free block is 0.
		b.Stamp = 0
		h.Release(b)
		return
	}
	if left := b.Left(); left != nil && left.IsFree() {
		list = a.hazards.concat(left.Stamp, list)
	}
	if right := b.Right(); right != nil && right.IsFree() {
		list = a.hazards.concat(list, right.Stamp)
	}
	h.Release(b).Stamp = list
}

// allHazards visits the hazards that are not known to be over.
func (a *Arena) allHazards() iter.Seq[*hazard] {
	return func(yield func(*hazard) bool) {
		for i := range a.hazards.all {
			if z := &a.hazards.all[i]; !z.mark.Known() && !yield(z) {
				return
			}
		}
	}
}

// addRegion needs Pool.mu too. It returns the region's one block, which is taken.
func (a *Arena) addRegion(class Class, r *region, backed int) *tlsf.Block {
	h := a.heap(class)
	r.Range = h.AddRange(r.addr, r.size, backed)
	h.regions = slices.Insert(slices.Clip(h.regions), h.regionsUpTo(r.addr), r)
	return r.First
}

// removeRegion needs Pool.mu too, and a region that is idle.
func (a *Arena) removeRegion(h *heap, r *region) {
	a.hazards.dropBelow(r.First.Stamp, r.First.End(), nil)
	h.Cut(r.Range, r.First)
	at := h.regionsUpTo(r.addr) - 1
	h.regions = append(h.regions[:at:at], h.regions[at+1:]...) // a copy, since callers are ranging over the old list
}

// idle reports whether a region is all free, with no work left on it.
func (a *Arena) idle(r *region) bool {
	return r.Idle() && a.hazards.blocker(r.First, r.size, nil) == nil
}

func (h *heap) regionsUpTo(addr uintptr) int {
	return sort.Search(len(h.regions), func(i int) bool { return h.regions[i].addr > addr })
}

// regionOf finds the region that holds an address. Either Pool.mu or Mu will do.
func (a *Arena) regionOf(addr uintptr) *region {
	for _, h := range a.heaps {
		if h == nil {
			continue
		}
		if at := h.regionsUpTo(addr) - 1; at >= 0 && addr-h.regions[at].addr < uintptr(h.regions[at].size) {
			return h.regions[at]
		}
	}
	return nil
}

// regions visits each region with its heap. Either Pool.mu or Mu will do.
func (a *Arena) regions() iter.Seq2[*heap, *region] {
	return func(yield func(*heap, *region) bool) {
		for _, h := range a.heaps {
			if h == nil {
				continue
			}
			for _, r := range h.regions {
				if !yield(h, r) {
					return
				}
			}
		}
	}
}
