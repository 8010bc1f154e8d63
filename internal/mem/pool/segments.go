package pool

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// State is what a segment is doing.
type State uint8

// The states.
const (
	Free State = iota
	InUse
	Pending
	Retired
)

// Segment is a run of addresses with memory behind it.
type Segment struct {
	Region uintptr
	Addr   uintptr
	Size   int
	State  State
	Stream *timeline.Timeline // whose arena it lies in; nil for any other
}

// Segments lists the memory that has an address, by arena and then by address. What graphs keep counts as in use.
func (p *Pool) Segments() []Segment {
	p.mu.Lock()
	defer p.mu.Unlock()
	blocks := p.allBlocks()
	segments := make([]Segment, 0, len(blocks))
	for _, s := range blocks {
		segments = p.appendMapped(segments, p.shared.regionOf(s.Addr), s)
	}
	slices.SortFunc(segments, func(a, b Segment) int {
		return cmp.Or(cmp.Compare(handleOf(a.Stream), handleOf(b.Stream)), cmp.Compare(a.Addr, b.Addr))
	})
	if pages := p.pages(); pages != nil {
		for _, s := range pages.allSpans() {
			r, held := s.region, s.held()*p.cfg.PageSize
			segments = p.appendMapped(segments, r, Segment{Addr: r.addr, Size: held, State: InUse})
			segments = p.appendMapped(segments, r, Segment{Addr: r.addr + uintptr(held), Size: r.size - held, State: s.slackState()})
		}
	}
	return segments
}

// Locate reports whether a range touches the pool's addresses, with or without memory behind them, and whether all of it is
// in what a span's owner may touch. It does not wait for a mapping that is under way.
func (p *Pool) Locate(addr uintptr, size int) (touches, inSpan bool) {
	overlaps := func(r *region) bool { return addr-r.addr < uintptr(r.size) || r.addr-addr < uintptr(size) }
	if pages := p.pages(); pages != nil {
		for _, s := range pages.allSpans() {
			if overlaps(s.region) {
				return true, addr >= s.Addr() && size <= s.held()*p.cfg.PageSize-int(addr-s.Addr())
			}
		}
	}
	p.shared.Mu.Lock()
	defer p.shared.Mu.Unlock()
	for _, r := range p.shared.regions() {
		if overlaps(r) {
			return true, false
		}
	}
	return false, false
}

func handleOf(stream *timeline.Timeline) uintptr {
	if stream == nil {
		return 0
	}
	return stream.Handle()
}

// allBlocks describes the blocks of every arena by address, with or without memory behind them. The arenas are read one
// after another, so a free range that changes arena meanwhile may be missing; none is listed twice.
func (p *Pool) allBlocks() (blocks []Segment) {
	for _, a := range p.arenas() {
		a.Mu.Lock()
		for _, q := range slices.Collect(maps.Values(a.pending.byStream)) {
			if q.stream != nil {
				a.collectQueue(q)
			}
		}
		pending, count := a.pending.blocks(), 0
		for range a.blocks() {
			count++
		}
		blocks = slices.Grow(blocks, count) // growing by steps would leave several times as much garbage
		for b := range a.blocks() {
			s := Segment{Addr: b.Addr, Size: b.Size, State: InUse, Stream: a.stream}
			switch {
			case a.role == roleGraph:
			case b.IsFree():
				s.State = Free
			case pending[b]:
				s.State = Pending
			case a == p.shared && p.cfg.PageSize == 0 && a.regionOf(b.Addr).retired[b]:
				s.State = Retired
			}
			blocks = append(blocks, s)
		}
		a.Mu.Unlock()
	}
	return withoutOverlaps(blocks)
}

// withoutOverlaps sorts blocks by address, and cuts from each what an earlier one has. Of two, one in use stays whole.
func withoutOverlaps(blocks []Segment) []Segment {
	slices.SortFunc(blocks, func(a, b Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	kept := blocks[:0]
	for _, s := range blocks {
		if len(kept) > 0 {
			last := &kept[len(kept)-1]
			if shared := int(last.Addr + uintptr(last.Size) - s.Addr); shared > 0 && s.State == InUse && last.State != InUse {
				last.Size -= shared
			} else if shared > 0 {
				s.Addr, s.Size = s.Addr+uintptr(shared), s.Size-shared
			}
		}
		if s.Size > 0 {
			kept = append(kept, s)
		}
	}
	return slices.DeleteFunc(kept, func(s Segment) bool { return s.Size <= 0 })
}

// appendMapped adds the parts of s where pages serve.
func (p *Pool) appendMapped(segments []Segment, r *region, s Segment) []Segment {
	s.Region = r.addr
	pages := p.pages()
	if pages == nil {
		return append(segments, s)
	}
	w := pages.windowOf(r, s.Addr, s.Size)
	for first, end := range r.runs(w.first, min(w.end, len(r.slots)), (*slot).serves) {
		addr, size := pages.addresses(window{r, first, end})
		part := s
		part.Addr = max(addr, s.Addr)
		part.Size = int(min(addr+uintptr(size), s.Addr+uintptr(s.Size)) - part.Addr)
		segments = append(segments, part)
	}
	return segments
}
