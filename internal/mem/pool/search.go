package pool

import (
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// searchSteps bounds the blocks and hazards that one search looks at.
const searchSteps = 128

// survey is what a search of the shared arena has found.
type survey struct {
	// The tightest gap: a range with memory behind it, from which no hazard keeps the request's stream.
	block *tlsf.Block
	addr  uintptr
	size  int

	awaited  [8]timeline.Mark // the oldest of each stream that was in the way
	streams  int
	cutShort bool // there were more hazards or streams than it could look at
}

// takeShared takes the best fit if the streams in its way have finished, as a lone stream would. Otherwise it takes the
// tightest gap between the hazards that are not over.
func (p *Pool) takeShared(r *request) (Piece, error) {
	for busy := 0; busy < maxInquiries; {
		piece, inTheWay, err := p.takeBestFit(r)
		if inTheWay.Ticket == 0 {
			return piece, err
		}
		if inTheWay.JustBusy() {
			if piece, _, err := p.takeGap(r); piece.Block != nil || err != nil {
				return piece, err
			}
		}
		if inTheWay.Poll() {
			continue
		}
		inTheWay.NoteBusy()
		var found survey
		p.shared.Mu.Lock()
		p.shared.noteCrowded()
		p.survey(r, &found)
		p.shared.Mu.Unlock()
		for _, m := range found.awaited[:found.streams] {
			if m.Timeline == inTheWay.Timeline || !m.Poll() {
				busy++
			}
		}
		piece, cutShort, err := p.takeGap(r)
		if piece.Block != nil || err != nil || !cutShort || !p.setAside(r, inTheWay.Timeline) {
			return piece, err
		}
		busy++
	}
	return Piece{}, nil
}

func (p *Pool) takeBestFit(r *request) (_ Piece, inTheWay timeline.Mark, err error) {
	r.lock()
	defer r.unlock()
	h, b := p.bestFit(r)
	if b == nil {
		return Piece{}, inTheWay, nil
	}
	if z := p.shared.hazards.blocker(b, r.size, r.stream); z != nil {
		return Piece{}, z.mark, nil
	}
	if b.Backed < r.size {
		return Piece{}, inTheWay, nil
	}
	p.shared.takeFront(h, b, r.size, r.stream)
	piece, err := p.handOut(r, r.from, b, false)
	return piece, inTheWay, err
}

func (p *Pool) takeGap(r *request) (_ Piece, cutShort bool, err error) {
	r.lock()
	defer r.unlock()
	var found survey
	if p.survey(r, &found); found.block == nil {
		return Piece{}, found.cutShort, nil
	}
	b := p.shared.takeAt(p.shared.heaps[r.from], found.block, found.addr, r.size, r.stream)
	piece, err := p.handOut(r, r.from, b, false)
	return piece, false, err
}

// survey needs the shared arena's lock.
func (p *Pool) survey(r *request, found *survey) {
	h := p.shared.heaps[r.from]
	if h == nil || p.frozen {
		return
	}
	steps := searchSteps
	for b := range h.Fits(r.size) {
		if steps -= found.look(&p.shared.hazards, b, r, steps); steps <= 0 {
			found.cutShort = true
			return
		}
	}
}

// look adds a free block's gaps to the survey, in at most so many steps.
func (s *survey) look(hazards *hazardTable, b *tlsf.Block, r *request, most int) (steps int) {
	from, backed := b.Addr, b.Addr+uintptr(b.Backed)
	offer := func(to uintptr) {
		if size := int(to - from); int(min(to, backed)-from) >= r.size && (s.block == nil || size < s.size) {
			s.block, s.addr, s.size = b, from, size
		}
	}
	for z := range hazards.each(b.Stamp) {
		if steps++; steps >= most {
			offer(z.from)
			return steps
		}
		if z.stops(r.stream) {
			offer(z.from)
			from = z.to
			s.await(z.mark)
		}
	}
	offer(b.End())
	return steps + 1
}

func (s *survey) await(m timeline.Mark) {
	for i := range s.awaited[:s.streams] {
		if s.awaited[i].Timeline == m.Timeline {
			s.awaited[i].Ticket = min(s.awaited[i].Ticket, m.Ticket)
			return
		}
	}
	if s.streams < len(s.awaited) {
		s.awaited[s.streams] = m
		s.streams++
	} else {
		s.cutShort = true
	}
}
