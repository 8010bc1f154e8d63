package streamrace

import (
	"cmp"
	"slices"
	"sort"
)

// Span is the bytes of an allocation from Start up to End.
type Span struct{ Start, End int }

// Rows is count runs of width bytes, whose starts are a pitch apart.
func Rows(start, width, pitch, count int) []Span {
	if pitch == width {
		return []Span{{start, start + width*count}}
	}
	spans := make([]Span, count)
	for i := range spans {
		spans[i] = Span{start + i*pitch, start + i*pitch + width}
	}
	return spans
}

// tidy sorts spans in place, drops the empty ones and joins those that touch.
func tidy(spans []Span) []Span {
	slices.SortFunc(spans, func(a, b Span) int { return cmp.Compare(a.Start, b.Start) })
	kept := spans[:0]
	for _, s := range spans {
		switch last := len(kept) - 1; {
		case s.Start == s.End:
		case last >= 0 && s.Start <= kept[last].End:
			kept[last].End = max(kept[last].End, s.End)
		default:
			kept = append(kept, s)
		}
	}
	return kept
}

// firstShared finds the lowest run of bytes that two tidy lists, neither empty, have in common.
func firstShared(a, b []Span) (Span, bool) {
	if a[len(a)-1].End <= b[0].Start || b[len(b)-1].End <= a[0].Start {
		return Span{}, false
	}
	if len(a) > len(b) {
		a, b = b, a
	}
	for _, s := range a {
		b = b[sort.Search(len(b), func(i int) bool { return b[i].End > s.Start }):]
		if len(b) > 0 && b[0].Start < s.End {
			return Span{max(s.Start, b[0].Start), min(s.End, b[0].End)}, true
		}
	}
	return Span{}, false
}
