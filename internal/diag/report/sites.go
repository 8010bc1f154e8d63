package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

const (
	mostSites  = 10
	mostFrames = 24
)

// Frame is one call.
type Frame struct {
	Function string
	File     string
	Line     int
}

// Place is the file and line, as far as they are known.
func (f Frame) Place() string {
	if f.Line <= 0 {
		return f.File
	}
	return fmt.Sprintf("%s:%d", f.File, f.Line)
}

// ShortPlace is Place without the folders.
func (f Frame) ShortPlace() string {
	f.File = f.File[strings.LastIndexAny(f.File, `/\`)+1:]
	return f.Place()
}

// Tally is what was allocated from somewhere.
type Tally struct {
	Live         int // bytes, at the moment that the page shows
	Count, Bytes int // over all the time that it covers
}

// Add adds more to t.
func (t *Tally) Add(more Tally) {
	*t = Tally{t.Live + more.Live, t.Count + more.Count, t.Bytes + more.Bytes}
}

func (t Tally) compare(other Tally) int {
	return cmp.Or(cmp.Compare(t.Live, other.Live), cmp.Compare(t.Bytes, other.Bytes))
}

// Sites adds up stacks by their innermost frame. The zero value is empty.
type Sites struct{ byFrame map[Frame]*site }

type site struct {
	Frame
	Tally
	Stack    []Frame // the one of its stacks with the most bytes
	Omitted  int     // frames left out of Stack
	Bar      string
	heaviest Tally
}

// Add takes a stack, with its innermost frame first. It may have no frames.
func (s *Sites) Add(stack []Frame, tally Tally) {
	frame := Frame{Function: "(no stack recorded)"}
	if len(stack) > 0 {
		frame = stack[0]
	}
	if s.byFrame == nil {
		s.byFrame = map[Frame]*site{}
	}
	at := s.byFrame[frame]
	if at == nil {
		at = &site{Frame: frame}
		s.byFrame[frame] = at
	}
	at.Add(tally)
	if tally.compare(at.heaviest) > 0 {
		at.heaviest, at.Stack, at.Omitted = tally, stack[:min(len(stack), mostFrames)], max(len(stack)-mostFrames, 0)
	}
}

// Rows is the sites that hold the most, and then the sum of the rest, for the template.
func (s *Sites) Rows() any {
	sites := slices.SortedFunc(maps.Values(s.byFrame), func(a, b *site) int {
		return cmp.Or(b.compare(a.Tally), cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Function, b.Function))
	})
	if len(sites) > mostSites+1 {
		rest := &site{Frame: Frame{Function: fmt.Sprintf("(%s other sites)", Count(len(sites)-mostSites))}}
		for _, other := range sites[mostSites:] {
			rest.Add(other.Tally)
		}
		sites = append(sites[:mostSites], rest)
	}
	most := 0
	for _, at := range sites {
		most = max(most, at.Live)
	}
	for _, at := range sites {
		at.Bar = percent(at.Live, most)
	}
	return sites
}
