package trace

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"

	"github.com/gpumem/gpumem/internal/format/lenientcsv"
)

const (
	lowerColumn = iota
	upperColumn
	bytesColumn
	idColumn
	gapsColumn
)

// inclusiveEnd is the name under which the upper column is the last time that a buffer is live.
const inclusiveEnd = "end"

var minimallocLayout = lenientcsv.Layout{
	Name:     "minimalloc",
	Header:   "id,lower,upper,size",
	Columns:  []string{"lower", "upper", "size", "id", "gaps"},
	Required: idColumn,

	OtherHeaders: []string{"id,start,end,size"},
	Aliases:      map[string][]string{"lower": {"start", "begin"}, "upper": {inclusiveEnd}, "id": {"buffer", "buffer_id"}},
}

var totalLabel = regexp.MustCompile(`(?i)^(grand )?(totals?|sum):?$`)

type minimallocReader struct {
	*lenientcsv.Table
	trace                     *Trace
	edges                     edgeSorter
	buffers, bytes            int
	neverLive, totals, gapped int
}

func readMinimalloc(rows *lenientcsv.Table) (*Trace, error) {
	t := &Trace{Format: "minimalloc", packed: new(packedEvents)}
	r := minimallocReader{Table: rows, trace: t, edges: edgeSorter{perRun: edgesPerRun}}
	if err := rows.Each(r.add); err != nil {
		return nil, err
	}
	for e := range r.edges.drain {
		t.packed.add(Event{Action: e.action, Pointer: uint64(e.line), Size: e.size, Line: e.line}, 0) // the line serves as a pointer
	}
	if r.neverLive > 0 {
		t.notef("Buffers whose lower equals their upper are never live, and are left out: %d.", r.neverLive)
	}
	if r.totals > 0 {
		t.notef("A row of totals is left out.")
	}
	if r.gapped > 0 {
		t.notef("Buffers with gaps stay allocated during them, since an allocator cannot lend their memory: %d.", r.gapped)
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
	lower, upper, err := r.lifetime()
	if err != nil {
		return err
	}
	r.buffers, r.bytes = r.buffers+1, r.bytes+size
	if lower == upper {
		r.neverLive++
		return nil
	}
	if r.Cell(gapsColumn) != "" {
		r.gapped++
	}
	r.trace.noteOpenEnd(r.Table, line, lowerColumn, upperColumn, bytesColumn)
	r.edges.add(edge{lower, size, line, Allocate})
	r.edges.add(edge{upper, size, line, Free})
	return nil
}

// lifetime returns the half-open range of times at which the row's buffer is live.
func (r *minimallocReader) lifetime() (lower, upper int, err error) {
	lower, lowerErr := r.SignedInt(lowerColumn)
	written, upperErr := r.SignedInt(upperColumn)
	if err := cmp.Or(lowerErr, upperErr); err != nil {
		return 0, 0, err
	}
	upper, until := written, "until just before"
	if r.ColumnName(upperColumn) == inclusiveEnd {
		if written == math.MaxInt {
			return 0, 0, r.CellError(upperColumn, errors.New("is too large; it must be under 2^63-1"))
		}
		upper, until = written+1, "up to and including"
	}
	switch {
	case upper >= lower:
		return lower, upper, nil
	case r.EndsIn(upperColumn):
		return 0, 0, lenientcsv.ErrCut
	}
	return 0, 0, fmt.Errorf("%s %d is below %s %d; a buffer lives from %[3]s %[5]s %[1]s",
		r.ColumnName(upperColumn), written, r.ColumnName(lowerColumn), lower, until)
}
