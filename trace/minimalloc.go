package trace

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/gpumem/gpumem/internal/format/lenientcsv"
)

const (
	lowerColumn = iota
	upperColumn
	bytesColumn
	idColumn
)

var minimallocLayout = lenientcsv.Layout{
	Name:     "minimalloc",
	Header:   "id,lower,upper,size",
	Columns:  []string{"lower", "upper", "size", "id"},
	Required: idColumn,
}

var totalLabel = regexp.MustCompile(`(?i)^(grand )?(totals?|sum):?$`)

// An edge is one end of a buffer's life.
type edge struct{ time, size, line int }

type minimallocReader struct {
	*lenientcsv.Table
	starts, ends      []edge
	buffers, bytes    int
	neverLive, totals int
}

func readMinimalloc(rows *lenientcsv.Table) (*Trace, error) {
	r := minimallocReader{Table: rows}
	if err := rows.Each(r.add); err != nil {
		return nil, err
	}
	t := &Trace{Format: "minimalloc", Events: mergeEdges(r.starts, r.ends)}
	if r.neverLive > 0 {
		t.notef("Buffers whose lower equals their upper are never live, and are left out: %d.", r.neverLive)
	}
	if r.totals > 0 {
		t.notef("A row of totals is left out.")
	}
	return t, nil
}

func (r *minimallocReader) add(line int) error {
	size, err := r.Int(bytesColumn)
	if err != nil {
		return err
	}
	// A buffer may be called "total", so the sum must be right too.
	if size == r.bytes && r.buffers > 1 && totalLabel.MatchString(r.Cell(idColumn)) {
		r.totals++
		return nil
	}
	r.buffers, r.bytes = r.buffers+1, r.bytes+size
	lower, lowerErr := r.Int(lowerColumn)
	upper, upperErr := r.Int(upperColumn)
	switch err := cmp.Or(lowerErr, upperErr); {
	case err != nil:
		return err
	case upper < lower:
		return fmt.Errorf("upper %d is below lower %d; a buffer lives from lower until just before upper", upper, lower)
	case upper == lower:
		r.neverLive++
	default:
		r.starts, r.ends = append(r.starts, edge{lower, size, line}), append(r.ends, edge{upper, size, line})
	}
	return nil
}

// mergeEdges puts the frees at each time before its allocations, since lifetimes are half-open. A buffer's line serves
// as its pointer.
func mergeEdges(starts, ends []edge) []Event {
	inOrder := func(a, b edge) int { return cmp.Or(cmp.Compare(a.time, b.time), cmp.Compare(a.line, b.line)) }
	slices.SortFunc(starts, inOrder)
	slices.SortFunc(ends, inOrder)
	events := make([]Event, 0, 2*len(starts))
	emit := func(action Action, e edge) {
		events = append(events, Event{Action: action, Pointer: uint64(e.line), Size: e.size, Line: e.line})
	}
	for _, end := range ends {
		for ; len(starts) > 0 && starts[0].time < end.time; starts = starts[1:] {
			emit(Allocate, starts[0])
		}
		emit(Free, end)
	}
	return events
}
