// Package lenientcsv reads logs in CSV that may have been saved again by a spreadsheet or by Windows. It accepts UTF-8
// and UTF-16, any line ends, the common separators, titles above the header, columns in any order, and numbers with
// thousands separators or in scientific notation.
package lenientcsv

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// Limits bound the time and memory that a file can cost.
type Limits struct {
	RowBytes int
	Lines    int
}

// Error is a fault in a file, and the line that it is on.
type Error struct {
	Line int // counted from 1
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// Table is the rows of a CSV file, one at a time.
type Table struct {
	header
	in   *lines
	row  []string
	ints intParser
}

// Open reads content up to the first line that is the header of one of the layouts, which becomes the table's Layout.
// what names the file in messages, as in "an allocation log". The error is an *Error.
func Open(content *bufio.Reader, limits Limits, what string, layouts ...*Layout) (*Table, error) {
	in := newLines(content, limits)
	h, err := findHeader(in, what, layouts)
	if err != nil {
		return nil, err
	}
	return &Table{header: h, in: in, ints: newIntParser(h.separator)}, nil
}

// Each calls visit with the table at every row that holds data. It stops at the first error, and returns an *Error.
func (t *Table) Each(visit func(line int) error) error {
	rows := newCSVReader(t.in, t.separator)
	for {
		t.in.endRow()
		var err error
		if t.row, err = rows.Read(); errors.Is(err, io.EOF) {
			return nil
		}
		if quoting, ok := errors.AsType[*csv.ParseError](err); ok {
			// A quote left open on an earlier line is a fault, which would swallow whole rows.
			if t.in.unended && t.in.rowStart == t.in.number && errors.Is(err, csv.ErrQuote) {
				t.cutLine = t.in.rowStart
				return nil
			}
			return &Error{Line: t.in.rowStart, Err: quoting.Err}
		} else if err != nil {
			return err
		}
		if t.holdsNoData() {
			continue
		}
		if t.isCut() {
			err = ErrCut
		} else if err = t.checkWidth(); err == nil {
			err = visit(t.in.rowStart)
		}
		if errors.Is(err, ErrCut) {
			t.cutLine = t.in.rowStart
		} else if err != nil {
			return &Error{Line: t.in.rowStart, Err: err}
		}
	}
}

// holdsNoData spots a blank row, and the header again where the parts of a file were joined.
func (t *Table) holdsNoData() bool {
	if !slices.ContainsFunc(t.row, isFilled) {
		return true
	}
	for column, name := range t.names[:t.Required] {
		if !strings.EqualFold(t.Cell(column), name) {
			return false
		}
	}
	return true
}

func isGraphicASCII(c byte) bool { return c > ' ' && c <= '~' }

func isFilled(cell string) bool { return trimCell(cell) != "" }

func (t *Table) checkWidth() error {
	tooMany := len(t.row) > t.width && slices.ContainsFunc(t.row[t.width:], isFilled)
	tooFew := len(t.row) <= slices.Max(t.position[:t.Required])
	if tooMany || tooFew {
		return fmt.Errorf("the header has %d fields, but this row has %d", t.width, len(t.row))
	}
	return nil
}

// ColumnName returns which of a column's names the file uses.
func (t *Table) ColumnName(column int) string { return t.names[column] }

// Cell returns a column's text, or "" if the file or the row lacks it.
func (t *Table) Cell(column int) string {
	if at := t.position[column]; at >= 0 && at < len(t.row) {
		return trimCell(t.row[at])
	}
	return ""
}

// Int reads a cell that holds a whole number, which must not be negative.
func (t *Table) Int(column int) (int, error) {
	text := t.Cell(column)
	n, err := t.ints.parse(text)
	switch {
	case err == nil:
		return n, nil
	case t.EndsIn(column) && errors.Is(err, errNotInt) && strings.IndexFunc(text, unicode.IsDigit) == 0:
		return 0, ErrCut // as in "1.04E"
	}
	return 0, t.CellError(column, err)
}

// SignedInt is Int for a column whose numbers may be negative.
func (t *Table) SignedInt(column int) (int, error) {
	text := t.Cell(column)
	if n, err := strconv.Atoi(text); err == nil {
		return n, nil
	}
	digits := strings.TrimPrefix(strings.Replace(text, "\u2212", "-", 1), "-")
	switch {
	case digits == text:
		return t.Int(column)
	case digits == "" && t.EndsIn(column):
		return 0, ErrCut
	case strings.IndexFunc(digits, unicode.IsDigit) != 0:
		return 0, t.CellError(column, errNotInt)
	}
	n, err := t.ints.parse(digits)
	if err != nil {
		return 0, t.CellError(column, err)
	}
	return -n, nil
}

// IntOrZero is Int for a column that may be garbled. It gives 0 for a bad cell, and its cells have no effect on how
// Int reads separators.
func (t *Table) IntOrZero(column int) int {
	parser := newIntParser(t.separator)
	n, _ := parser.parse(t.Cell(column))
	return n
}

// CellError puts a cell's column and text before err, which completes the sentence, as in "is negative".
func (t *Table) CellError(column int, err error) error {
	text := t.Cell(column)
	if text == "" {
		return fmt.Errorf("%s is empty", t.names[column])
	}
	return fmt.Errorf("%s %.40q %w", t.names[column], text, err)
}

// trimCell strips the spaces around a cell, a stray byte-order mark, and the Ctrl-Z that ends a file joined by Windows.
func trimCell(cell string) string {
	if n := len(cell); n > 0 && isGraphicASCII(cell[0]) && isGraphicASCII(cell[n-1]) {
		return cell
	}
	return strings.TrimFunc(cell, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\x1a' })
}
