package pool

import (
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// State is what a segment is doing.
type State uint8

// The states.
const (
	Free State = iota
	InUse
	Pending
)

// Segment is a run of addresses with memory behind it.
type Segment struct {
	Region uintptr
	Addr   uintptr
	Size   int
	State  State
	Stream *timeline.Timeline // whose arena it lies in; nil for the shared one
}

// Segments lists every byte of mapped memory once, by arena and then by address.
func (p *Pool) Segments() []Segment {
	p.mu.Lock()
	defer p.mu.Unlock()
	arenas := *p.arenas.Load()
	leased := map[*tlsf.Block]bool{}
	for _, a := range arenas {
		for _, r := range a.regions() {
			leased[r.lease.Block] = true
		}
	}
	var segments []Segment
	for _, a := range arenas {
		segments = p.appendSegments(segments, a, leased)
	}
	if pages := p.pages(); pages != nil {
		segments = pages.appendSpanSegments(segments)
	}
	return segments
}

func (p *Pool) appendSegments(segments []Segment, a *Arena, leased map[*tlsf.Block]bool) []Segment {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	a.collect()
	pending := a.pendingBlocks()
	for _, r := range a.regions() {
		for b := range r.first.Onward() {
			s := Segment{Region: r.addr, Addr: b.Addr, Size: b.Size, State: InUse, Stream: a.stream}
			switch {
			case leased[b]:
				continue
			case b.IsFree():
				s.State = Free
			case pending[b]:
				s.State = Pending
			}
			segments = p.appendMapped(segments, r, s)
		}
	}
	return segments
}

// appendMapped adds the parts of s that have pages.
func (p *Pool) appendMapped(segments []Segment, r *region, s Segment) []Segment {
	pages := p.pages()
	if pages == nil {
		return append(segments, s)
	}
	first, end := pages.pagesTouched(r, s.Addr, s.Size)
	for start, stop := range r.runs(first, min(end, len(r.slots)), (*slot).mapped) {
		addr, size := pages.span(r, start, stop)
		part := s
		part.Addr = max(addr, s.Addr)
		part.Size = int(min(addr+uintptr(size), s.Addr+uintptr(s.Size)) - part.Addr)
		segments = append(segments, part)
	}
	return segments
}
