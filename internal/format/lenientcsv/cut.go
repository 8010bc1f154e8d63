package lenientcsv

import (
	"errors"
	"slices"
	"strings"
)

// ErrCut is what a visitor returns for a row that it finds to be cut off. The row is then left out.
var ErrCut = errors.New("the row is cut off")

// Cut says how a file stops short, if it does.
type Cut struct {
	Early bool // the file was meant to go on
	Line  int  // of the incomplete row or header that is left out, or 0
}

// Cut is valid once Each has returned.
func (t *Table) Cut() Cut { return Cut{Early: t.in.early || t.cutLine > 0, Line: t.cutLine} }

// EndsIn reports whether the file stops in this cell, with no line end. Editors save whole files so, and programs that
// are killed leave cut ones so; only the cell's meaning can tell which this is.
func (t *Table) EndsIn(column int) bool {
	return t.in.unended && !t.in.closed && t.position[column] == len(t.row)-1
}

// isCut reports whether the row is the last, and is cut off whatever its cells mean.
func (t *Table) isCut() bool {
	if !t.in.unended {
		return false
	}
	last := slices.Max(t.position[:t.Required])
	return t.in.early || len(t.row) <= last || len(t.row) == last+1 && (!isFilled(t.row[last]) || t.startsHeader(strings.Join(t.row, ",")))
}

// startsHeader reports whether line is the beginning of a header as programs write it.
func (l *Layout) startsHeader(line string) bool {
	return slices.ContainsFunc(append([]string{l.Header}, l.OtherHeaders...), func(header string) bool {
		return len(line) < len(header) && strings.EqualFold(header[:len(line)], line)
	})
}
