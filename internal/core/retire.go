package core

import "github.com/gpumem/gpumem/internal/mem/timeline"

// Claim is what a process that never released some shared memory may still do to it. Freed memory with a claim on it is
// retired: it stays reserved, and is not handed out.
type Claim uint8

// The claims, of which the first outweighs the second.
const (
	MayWrite Claim = iota
	MayRead

	claimCount
)

var claimReasons = [claimCount]string{
	MayWrite: "was writable by clients that never released it",
	MayRead:  "comes back when the clients that never released it are seen to exit",
}

// retirement is the claims on a sharedPiece. It is under shareable.mu.
type retirement struct {
	claims  [claimCount]int
	freed   bool
	restore func() // set once the pool has the piece as retired
}

func (r *retirement) claimed() bool { return r.claims != [claimCount]int{} }

// countRetired adds a freed piece to its chunk's figures, or takes it off. It needs shareable.mu.
func (p *sharedPiece) countRetired(sign int) {
	for claim, count := range p.claims {
		if p.freed && count > 0 {
			p.chunk.retired[claim] += sign * p.size
			return
		}
	}
}

// claim is called before the piece is freed, and lift at any time.
func (s *shareable) claim(p *sharedPiece, claim Claim) (lift func()) {
	p.chunk.hasRetired.Store(true)
	s.mu.Lock()
	defer s.mu.Unlock()
	p.claims[claim]++
	return func() {
		if s.owner.enter() != nil {
			return // The memory has gone with its allocator.
		}
		defer s.owner.exit()
		s.mu.Lock()
		p.countRetired(-1)
		p.claims[claim]--
		p.countRetired(+1)
		restore, claimed := p.restore, p.claimed()
		s.mu.Unlock()
		if restore != nil && !claimed {
			restore()
		}
	}
}

// retire is free for a piece with claims. The last of them may be lifted while its work finishes.
func (s *shareable) retire(p *sharedPiece, marks []timeline.Mark) {
	s.later.after(marks, 0, func() {
		restore := s.pool.Retire(p.Piece)
		s.mu.Lock()
		p.restore = restore
		claimed := p.claimed()
		s.mu.Unlock()
		if !claimed {
			restore()
		}
		s.dropSpentChunks()
	})
}

func (s *shareable) tally() Breakdown {
	b := s.pooled.tally()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, chunk := range s.chunks {
		for claim, size := range chunk.retired {
			b.claims[claim] += size
			b.Retired += size
		}
	}
	return b
}
