package pool

import "github.com/gpumem/gpumem/internal/mem/tlsf"

// Retire takes back a piece of a chunked pool's shared arena, whose work has finished, never to hand it out again.
func (p *Pool) Retire(piece Piece) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	r := p.shared.heaps[piece.Class].regionOf(piece.Block)
	if r.retired == nil {
		r.retired = map[*tlsf.Block]bool{}
	}
	r.retired[piece.Block] = true
}

// DropRetired gives back to the source each chunk that holds retired pieces and no others.
func (p *Pool) DropRetired() {
	chunks, ok := p.backing.(*chunked)
	if !ok {
		return
	}
	p.shared.poll()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.shared.removeSpent() {
		chunks.releaseInBackground(r)
	}
}

// removeSpent needs Pool.mu.
func (a *Arena) removeSpent() (removed []*region) {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for h, r := range a.regions() {
		if r.spent() {
			for b := range r.retired {
				h.Release(b)
			}
			h.removeRegion(r)
			removed = append(removed, r)
		}
	}
	return removed
}

func (r *region) spent() bool {
	if r.retired == nil {
		return false
	}
	for b := range r.first.Onward() {
		if !b.IsFree() && !r.retired[b] {
			return false
		}
	}
	return true
}
