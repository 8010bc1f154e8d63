package pool

import "github.com/gpumem/gpumem/internal/mem/tlsf"

// Retire takes back a piece of a chunked pool's shared arena, whose work has finished, and does not hand it out again
// before restore is called. That does nothing once the chunk has been dropped.
func (p *Pool) Retire(piece Piece) (restore func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	r := p.shared.regionOf(piece.Block.Addr)
	if r.retired == nil {
		r.retired = map[*tlsf.Block]bool{}
	}
	r.retired[piece.Block] = true
	return func() {
		defer p.cfg.Freed.Notify()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.shared.Mu.Lock()
		defer p.shared.Mu.Unlock()
		if r.retired[piece.Block] {
			delete(r.retired, piece.Block)
			p.shared.Put(piece.Block, large, nil, 0)
		}
	}
}

// DropRetired gives back to the source each chunk that holds retired pieces and no others.
func (p *Pool) DropRetired() {
	if chunks, ok := p.backing.(*chunked); ok {
		p.shared.pollAll()
		chunks.releaseInBackground(chunks.removeSpent())
	}
}

func (c *chunked) removeSpent() (removed []*region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shared.Mu.Lock()
	defer c.shared.Mu.Unlock()
	for h, r := range c.shared.regions() {
		if r.spent() {
			for b := range r.retired {
				c.shared.Put(b, large, nil, 0)
			}
			r.retired = nil
			c.remove(h, r)
			removed = append(removed, r)
		}
	}
	return removed
}

func (r *region) spent() bool {
	if len(r.retired) == 0 {
		return false
	}
	for b := range r.First.Onward() {
		if !b.IsFree() && !r.retired[b] {
			return false
		}
	}
	return true
}
