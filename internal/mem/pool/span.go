package pool

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Span is a range of addresses of its own in a paged pool, with pages behind its first part only. It can therefore
// grow without moving.
type Span struct {
	pool   *paged
	region *region // its slots are under Pool.mu; it has no blocks

	// Under paged.spansMu.
	pages   int             // how many the owner may touch
	mapped  int             // no slot from here on is mapped
	marks   []timeline.Mark // the work that may still touch the pages in between
	retired bool
}

// NewSpan reserves addresses for up to most bytes, and no memory. The pool must be paged.
func (p *Pool) NewSpan(most int) (*Span, error) {
	pages := p.pages()
	// Otherwise the addresses of released spans would come back only when pages run short.
	if err := pages.tidySpans(); err != nil {
		return nil, err
	}
	r, err := pages.reserveRange(most, most)
	if err != nil {
		return nil, err
	}
	s := &Span{pool: pages, region: r}
	pages.spansMu.Lock()
	defer pages.spansMu.Unlock()
	pages.spans = append(pages.spans, s)
	return s, nil
}

// Addr never changes.
func (s *Span) Addr() uintptr { return s.region.addr }

// Grow puts memory behind the first size bytes. Its error is a *Shortage when memory is all that it lacks.
func (s *Span) Grow(size int) error {
	p := s.pool
	p.pollSpans()
	err := s.grow(size)
	short, ok := errors.AsType[*Shortage](err)
	if ok && p.poll(short.Marks) {
		err = s.grow(size)
	}
	if short, ok = errors.AsType[*Shortage](err); ok {
		p.addPending(&short.Forecast)
	}
	return err
}

func (s *Span) grow(size int) error {
	p := s.pool
	p.mu.Lock()
	defer p.unlock()
	if p.frozen {
		return ErrAsleep
	}
	// Claimed first, so that gather does not take back the pages that an earlier Shrink left here.
	wanted := p.pagesFor(size)
	p.spansMu.Lock()
	had := s.pages
	s.pages, s.mapped = max(had, wanted), max(s.mapped, wanted)
	p.spansMu.Unlock()
	if wanted <= had {
		return nil
	}
	err := p.gather(s.region.countAbsent(had, wanted), nil)
	if err == nil {
		err = p.populate(s.region, had, wanted)
	}
	if err != nil {
		p.spansMu.Lock()
		s.pages, s.mapped = had, max(had, min(s.mapped, len(s.region.slots)))
		p.spansMu.Unlock()
	}
	return err
}

// Shrink gives up the pages beyond size bytes, once the marks are reached. It makes no driver call, and must not run
// beside Grow.
func (s *Span) Shrink(size int, marks []timeline.Mark) {
	s.pool.spansMu.Lock()
	defer s.pool.spansMu.Unlock()
	s.shrink(size, marks)
}

func (s *Span) shrink(size int, marks []timeline.Mark) {
	s.pages = min(s.pages, s.pool.pagesFor(size))
	s.marks = slices.DeleteFunc(s.marks, func(old timeline.Mark) bool {
		return old.Known() || slices.ContainsFunc(marks, func(m timeline.Mark) bool { return m.Timeline == old.Timeline })
	})
	s.marks = append(s.marks, marks...)
}

// Release gives up the pages and the addresses, once the marks are reached.
func (s *Span) Release(marks []timeline.Mark) {
	s.pool.spansMu.Lock()
	s.shrink(0, marks)
	s.retired = true
	s.pool.spansMu.Unlock()
	for _, m := range marks {
		m.Fence()
	}
}

// Tidy unmaps now what Shrink gave up, if its work has finished.
func (s *Span) Tidy() error { return s.pool.tidySpans() }

func (p *paged) tidySpans() error {
	p.pollSpans()
	p.mu.Lock()
	defer p.unlock()
	return p.reapSpans()
}

func (s *Span) hasSlack() bool { return s.retired || s.mapped > s.pages }

func (p *paged) pagesFor(size int) int {
	return bytesize.RoundUp(size, p.cfg.PageSize) / p.cfg.PageSize
}

// spanForecast is the pages that spans have given up and that are not back yet.
func (p *paged) spanForecast() (forecast Forecast) {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	for _, s := range p.spans {
		if s.hasSlack() && len(s.marks) > 0 {
			forecast.Pending += (s.mapped - s.pages) * p.cfg.PageSize
			forecast.Marks = append(forecast.Marks, s.marks...)
		}
	}
	return forecast
}

func (p *paged) pollSpans() (progress bool) {
	for _, m := range p.spanForecast().Marks {
		progress = m.Poll() || progress
	}
	return progress
}

// reapSpans makes spare the pages that spans have given up and whose work has finished. It needs Pool.mu.
func (p *paged) reapSpans() error {
	if p.frozen {
		return nil
	}
	for _, s := range p.allSpans() {
		p.spansMu.Lock()
		s.marks = slices.DeleteFunc(s.marks, timeline.Mark.Known)
		ripe, kept, retired := s.hasSlack() && len(s.marks) == 0, s.pages, s.retired
		p.spansMu.Unlock()
		if !ripe {
			continue
		}
		if err := p.clear(s.region, kept, len(s.region.slots)); err != nil {
			return err
		}
		p.spansMu.Lock()
		if s.mapped = kept; retired {
			p.spans = slices.DeleteFunc(slices.Clone(p.spans), func(other *Span) bool { return other == s })
		}
		p.spansMu.Unlock()
		if retired {
			p.unreserveRange(s.region)
		}
	}
	return nil
}

func (p *paged) allSpans() []*Span {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	return slices.Clip(p.spans)
}

// held is how many pages the owner may touch.
func (s *Span) held() int {
	s.pool.spansMu.Lock()
	defer s.pool.spansMu.Unlock()
	return s.pages
}

func (p *paged) appendSpanSegments(segments []Segment) []Segment {
	for _, s := range p.allSpans() {
		r, held := s.region, s.held()*p.cfg.PageSize
		segments = p.appendMapped(segments, r, Segment{Region: r.addr, Addr: r.addr, Size: held, State: InUse})
		segments = p.appendMapped(segments, r, Segment{Region: r.addr, Addr: r.addr + uintptr(held), Size: r.size - held, State: Pending})
	}
	return segments
}
