package pool

import (
	"cmp"
	"container/list"
	"errors"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// spanInquiries bounds the spans that one call asks about in vain, unless it is short of memory.
const spanInquiries = 4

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
	slack   *list.Element // in paged.slack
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
	pages.spans[s] = struct{}{}
	return s, nil
}

// Addr never changes.
func (s *Span) Addr() uintptr { return s.region.addr }

// Grow puts memory behind the first size bytes. Its error is a *Shortage when memory is all that it lacks.
func (s *Span) Grow(size int) error {
	p := s.pool
	p.pollSpans(spanInquiries)
	err := s.grow(size)
	if _, short := errors.AsType[*Shortage](err); !short {
		return err
	}
	p.scarce.Add(1)
	defer p.scarce.Add(-1)
	earlier := p.reclaimAll(p.cfg.PageSize)
	err = s.grow(size)
	if short, ok := errors.AsType[*Shortage](err); ok {
		short.WholePages = true
		short.Merge(Forecast{Marks: earlier})
		p.addUnfinished(&short.Forecast, nil)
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
	w := window{s.region, had, wanted}
	p.reattach(w, nil)
	err := p.gather(w, nil)
	if err == nil {
		err = p.populate(w, nil)
	}
	if err != nil {
		p.spansMu.Lock()
		s.pages, s.mapped = had, max(had, min(s.mapped, len(s.region.slots)))
		s.noteSlack()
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
		return old.Known() || slices.ContainsFunc(marks, func(m timeline.Mark) bool { return m.Timeline == old.Timeline && m.Ticket >= old.Ticket })
	})
	s.marks = append(s.marks, marks...)
	s.noteSlack()
}

// noteSlack puts the span first among those to look at. It needs spansMu.
func (s *Span) noteSlack() {
	if s.slack == nil {
		s.slack = s.pool.slack.PushFront(s)
	} else {
		s.pool.slack.MoveToFront(s.slack)
	}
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
	p.pollSpans(spanInquiries)
	p.mu.Lock()
	defer p.unlock()
	return p.reapSpans(spanInquiries)
}

// addSpanForecast adds the pages that spans have given up and that are not back yet.
func (p *paged) addSpanForecast(forecast *Forecast) {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	for e := p.slack.Front(); e != nil; e = e.Next() {
		if s := e.Value.(*Span); len(s.marks) > 0 && (s.retired || s.mapped > s.pages) {
			forecast.Pending += (s.mapped - s.pages) * p.cfg.PageSize
			for _, m := range s.marks {
				forecast.await(m)
			}
		}
	}
}

// spanMarks lists the marks of the first spans with pages to give up.
func (p *paged) spanMarks(most int) (marks []timeline.Mark) {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	for e := p.slack.Front(); e != nil && most > 0; e, most = e.Next(), most-1 {
		marks = append(marks, e.Value.(*Span).marks...)
	}
	return marks
}

func (p *paged) pollSpans(most int) {
	for _, m := range p.spanMarks(most) {
		m.Poll()
	}
}

// reapSpans makes spare the pages that spans have given up and whose work has finished, until it has met so many busy
// spans. It needs Pool.mu.
func (p *paged) reapSpans(mostBusy int) error {
	for busy := 0; !p.frozen; {
		p.spansMu.Lock()
		if busy >= min(mostBusy, p.slack.Len()) {
			p.spansMu.Unlock()
			break
		}
		s := p.slack.Front().Value.(*Span)
		s.marks = slices.DeleteFunc(s.marks, timeline.Mark.Known)
		finished, kept, retired := len(s.marks) == 0 || !s.retired && s.mapped == s.pages, s.pages, s.retired
		if finished {
			p.slack.Remove(s.slack)
			s.slack = nil
		} else {
			p.slack.MoveToBack(s.slack)
		}
		p.spansMu.Unlock()
		if !finished {
			busy++
		} else if err := p.reap(s, kept, retired); err != nil {
			return err
		}
	}
	return nil
}

func (p *paged) reap(s *Span, kept int, retired bool) error {
	err := p.unmap(p.vacate(window{s.region, kept, len(s.region.slots)}))
	p.spansMu.Lock()
	switch {
	case err != nil:
		s.noteSlack()
	case retired:
		delete(p.spans, s)
	default:
		s.mapped = kept
	}
	p.spansMu.Unlock()
	if err == nil && retired {
		p.unreserveRange(s.region)
	}
	return err
}

// allSpans is in the order of their addresses.
func (p *paged) allSpans() []*Span {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	return slices.SortedFunc(maps.Keys(p.spans), func(a, b *Span) int { return cmp.Compare(a.Addr(), b.Addr()) })
}

// held is how many pages the owner may touch.
func (s *Span) held() int {
	s.pool.spansMu.Lock()
	defer s.pool.spansMu.Unlock()
	return s.pages
}
