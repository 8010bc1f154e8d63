package pool

import (
	"slices"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// A graph arena hands out memory that graphs touch at every launch. What is freed there stays there until Dissolve.

// graphAddresses is what a graph arena leases at a time for its large blocks, so that they lie in one range and merge.
const graphAddresses = 16 * bytesize.GiB

// AttachGraph makes the zero Arena into a graph arena.
func (p *Pool) AttachGraph(a *Arena) {
	a.Mu.Lock() // A Trim can see the arena already.
	a.pool, a.role = p, roleGraph
	a.Mu.Unlock()
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	p.graphs[a] = struct{}{}
}

// Seal says that a graph arena will hand out nothing more.
func (p *Pool) Seal(a *Arena) {
	a.lockBoth()
	defer a.unlockBoth()
	a.giveBackAddresses()
}

func (a *Arena) giveBackAddresses() {
	if a.addresses != nil {
		a.pool.shared.Put(a.addresses, graphs, nil, 0)
		a.addresses = nil
	}
}

// Dissolve returns a graph arena's memory to the pool once the marks of its last launches are reached. Its pieces
// follow as they are released.
func (p *Pool) Dissolve(a *Arena, launches []timeline.Mark) {
	a.lockBoth()
	a.giveBackAddresses()
	a.launches = slices.DeleteFunc(slices.Clone(launches), timeline.Mark.Known)
	var free []Piece
	for class, h := range a.heaps {
		if h == nil {
			continue
		}
		for _, b := range slices.Collect(h.FreeBlocks(tlsf.Unit)) {
			h.Take(b, b.Size)
			free = append(free, Piece{Arena: a, Block: b, Class: Class(class)})
		}
	}
	// Those that wait for other work must now wait for the launches too.
	for _, q := range a.pending.byStream {
		for i := range q.items {
			q.items[i].others = append(q.items[i].others, a.launches...)
		}
	}
	delete(p.graphs, a)
	a.role = roleStream
	a.noteLeases()
	a.unlockBoth()
	for _, piece := range free {
		piece.Release(nil)
	}
}

// growGraph maps pages after a graph arena's last large block, and so extends a free block that is there. It needs
// Pool.mu.
func (p *paged) growGraph(r *request) (Piece, error) {
	a := r.arena
	b, err := p.takeGraphAddresses(r)
	if err != nil {
		return Piece{}, err
	}
	region := p.shared.regionOf(b.Addr)
	_, err = p.back(p.windowOf(region, b.Addr, b.Size), nil, true)

	a.lockBoth()
	defer a.unlockBoth()
	if err != nil {
		b.Backed = 0
		a.giveBackAddresses()
		p.shared.Put(b, graphs, nil, 0)
		return Piece{}, err
	}
	b.Backed, b.Stamp = b.Size, 0
	h := a.heap(large)
	b = h.Release(a.addLease(large, graphs, b))
	if b.Size < r.size { // Another goroutine of the capture has taken the block that was to be extended.
		return Piece{}, &Shortage{Forecast: Forecast{Busy: true}}
	}
	h.Take(b, r.size)
	return Piece{Arena: a, Block: b, Class: large}, nil
}

// takeGraphAddresses returns a leased block of the shared arena, for the bytes that the request needs beyond the free
// ones at the end of its arena.
func (p *paged) takeGraphAddresses(r *request) (*tlsf.Block, error) {
	a := r.arena
	for {
		a.lockBoth()
		if b := a.splitAddresses(r.size); b != nil {
			a.unlockBoth()
			return b, nil
		}
		a.giveBackAddresses()
		a.unlockBoth()

		wanted := max(min(graphAddresses, p.cfg.Device.Info().Memory), r.size+p.cfg.PageSize)
		b, err := p.carve(&request{size: Round(wanted), from: graphs}, r.size)
		if err != nil {
			return nil, err
		}
		a.lockBoth()
		b = p.skipBusySlot(b)
		a.addresses, b.Stamp, b.Backed = b, leasedStamp, 0
		a.unlockBoth()
	}
}

// skipBusySlot gives back the start of a taken block of graph addresses if that lies in a stale slot with work on it,
// which cannot take a page yet. The caller holds the shared arena's lock.
func (p *paged) skipBusySlot(b *tlsf.Block) *tlsf.Block {
	w := p.windowOf(p.shared.regionOf(b.Addr), b.Addr, tlsf.Unit)
	addr, size := p.addresses(w)
	skipped := int(addr-b.Addr) + size
	if w.first >= len(w.slots) || w.slots[w.first].lastUse.Known() || skipped >= b.Size {
		return b
	}
	rest := p.shared.heaps[graphs].Split(b, skipped)
	p.shared.Put(b, graphs, nil, 0)
	return rest
}

func (a *Arena) splitAddresses(size int) *tlsf.Block {
	b := a.addresses
	if b == nil {
		return nil
	}
	if l := a.heap(large).leaseAt(b.Addr); l != nil && l.block == b.Left() && l.Last().IsFree() {
		size = max(size-l.Last().Size, tlsf.Unit)
	}
	switch {
	case b.Size < size:
		return nil
	case b.Size == size:
		a.addresses = nil
	default:
		a.addresses = a.pool.shared.heaps[graphs].Split(b, size)
	}
	return b
}
