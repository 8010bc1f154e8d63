package trace

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// A table is the rows of a CSV file, one at a time.
type table struct {
	header
	in     *lines
	row    []string
	counts countParser
}

func readCSV(in *lines) (*Trace, error) {
	h, err := findHeader(in)
	if err != nil {
		return nil, err
	}
	return h.read(&table{header: h, in: in, counts: newCountParser(h.separator)})
}

// each calls visit with the table at every row that holds data, and puts the line on its error.
func (t *table) each(visit func(line int) error) error {
	rows := newCSVReader(t.in, t.separator)
	for {
		t.in.endRow()
		var err error
		if t.row, err = rows.Read(); errors.Is(err, io.EOF) {
			return nil
		}
		if quoting, ok := errors.AsType[*csv.ParseError](err); ok {
			return &ParseError{Line: t.in.rowStart, Err: quoting.Err}
		} else if err != nil {
			return err
		}
		if t.holdsNoData() {
			continue
		}
		if err = t.checkWidth(); err == nil {
			err = visit(t.in.rowStart)
		}
		if err != nil {
			return &ParseError{Line: t.in.rowStart, Err: err}
		}
	}
}

// holdsNoData spots a blank row, and the header again where the parts of a file were joined.
func (t *table) holdsNoData() bool {
	if !slices.ContainsFunc(t.row, isFilled) {
		return true
	}
	for column, name := range t.columns[:t.required] {
		if !strings.EqualFold(t.cell(column), name) {
			return false
		}
	}
	return true
}

func isFilled(cell string) bool { return clean(cell) != "" }

func (t *table) checkWidth() error {
	tooMany := len(t.row) > t.width && slices.ContainsFunc(t.row[t.width:], isFilled)
	tooFew := len(t.row) <= slices.Max(t.position[:t.required])
	if tooMany || tooFew {
		return fmt.Errorf("the header has %d fields, but this row has %d", t.width, len(t.row))
	}
	return nil
}

// cell returns a column's text, or "" if the file or the row lacks it.
func (t *table) cell(column int) string {
	if at := t.position[column]; at >= 0 && at < len(t.row) {
		return clean(t.row[at])
	}
	return ""
}

func (t *table) count(column int) (int, error) {
	n, err := t.counts.parse(t.cell(column))
	if err != nil {
		return 0, t.errCell(column, err)
	}
	return n, nil
}

func (t *table) errCell(column int, err error) error {
	text := t.cell(column)
	if text == "" {
		return fmt.Errorf("%s is empty", t.columns[column])
	}
	return fmt.Errorf("%s %.40q %w", t.columns[column], text, err)
}
