package trace

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

func readRMM(in *lines) (*Trace, error) {
	h, err := findHeader(in)
	if err != nil {
		return nil, err
	}
	rows := newCSVReader(in, h.separator)
	parser := rowParser{header: h, sizes: newCountParser(h.separator)}
	t := &Trace{}
	for {
		in.endRow()
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return t, nil
		}
		if quoting, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, &ParseError{Line: in.rowStart, Err: quoting.Err}
		} else if err != nil {
			return nil, err
		}
		if parser.holdsNoEvent(row) {
			continue
		}
		event, err := parser.parse(row)
		if err != nil {
			return nil, &ParseError{Line: in.rowStart, Err: err}
		}
		event.Line = in.rowStart
		t.Events = append(t.Events, event)
	}
}

type rowParser struct {
	header
	sizes countParser
}

// holdsNoEvent spots a blank row, and the header again where the parts of a log were joined.
func (p *rowParser) holdsNoEvent(row []string) bool {
	if !slices.ContainsFunc(row, isFilled) {
		return true
	}
	for column, name := range columnNames[:threadColumn] {
		if !strings.EqualFold(p.cell(row, column), name) {
			return false
		}
	}
	return true
}

func isFilled(cell string) bool { return clean(cell) != "" }

func (p *rowParser) parse(row []string) (e Event, err error) {
	tooMany := len(row) > p.width && slices.ContainsFunc(row[p.width:], isFilled)
	tooFew := len(row) <= slices.Max(p.position[:threadColumn])
	if tooMany || tooFew {
		return e, fmt.Errorf("the header has %d fields, but this row has %d", p.width, len(row))
	}
	if e.Action, err = parseAction(p.cell(row, actionColumn)); err != nil {
		return e, p.errCell(row, actionColumn, err)
	}
	if e.Pointer, err = parseAddress(p.cell(row, pointerColumn)); err != nil && e.Action != AllocateFailure {
		return e, p.errCell(row, pointerColumn, err)
	}
	if e.Size, err = p.sizes.parse(p.cell(row, sizeColumn)); err != nil {
		return e, p.errCell(row, sizeColumn, err)
	}
	if e.Stream, err = parseAddress(p.cell(row, streamColumn)); err != nil {
		return e, p.errCell(row, streamColumn, err)
	}
	// Spreadsheets ruin these two most often, and a replay needs neither.
	threads := newCountParser(p.separator)
	if thread, err := threads.parse(p.cell(row, threadColumn)); err == nil {
		e.Thread = uint64(thread)
	}
	e.Time = parseClock(p.cell(row, timeColumn))
	return e, nil
}

func (p *rowParser) errCell(row []string, column int, err error) error {
	text := p.cell(row, column)
	if text == "" {
		return fmt.Errorf("%s is empty", columnNames[column])
	}
	return fmt.Errorf("%s %.40q %w", columnNames[column], text, err)
}
