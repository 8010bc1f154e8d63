package trace

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpumem/gpumem/internal/diag/tracelog"
	"github.com/gpumem/gpumem/internal/format/lenientcsv"
)

const (
	actionColumn = iota
	pointerColumn
	sizeColumn
	streamColumn
	threadColumn
	timeColumn
)

var rmmLayout = lenientcsv.Layout{
	Name:     "RMM",
	Header:   tracelog.Header,
	Columns:  []string{"Action", "Pointer", "Size", "Stream", "Thread", "Time"},
	Required: threadColumn,
}

func readRMM(rows *lenientcsv.Table) (*Trace, error) {
	t := &Trace{Format: "rmm", packed: new(packedEvents)}
	streams := streamSpellings{}
	return t, rows.Each(func(line int) error {
		event, err := parseEvent(rows)
		stream := rows.Cell(streamColumn)
		switch {
		case err != nil:
			return err
		case rows.EndsIn(streamColumn) && streams.looksCut(stream, rows.Cell(timeColumn)):
			return lenientcsv.ErrCut
		case !streams[stream]:
			t.noteOpenEnd(rows, line, streamColumn)
			streams.add(stream)
		}
		t.noteOpenEnd(rows, line, actionColumn, pointerColumn, sizeColumn)
		event.Line = line
		t.packed.add(event, 0)
		return nil
	})
}

// streamSpellings is the text of a log's first distinct streams.
type streamSpellings map[string]bool

func (s streamSpellings) add(text string) {
	const mostStreams, mostBytes = 1 << 16, 64
	if len(s) < mostStreams && len(text) <= mostBytes {
		s[strings.Clone(text)] = true
	}
}

// looksCut judges the stream of a last row that has no line end.
func (s streamSpellings) looksCut(text, clock string) bool {
	for seen := range s {
		if len(seen) > len(text) && strings.HasPrefix(seen, text) {
			return true
		}
	}
	// A logger ends every row, so a new stream in a row with a logger's clock is cut. A typed row is taken as it is.
	isNil := text == "0x0" || text == "(nil)"
	return !s[text] && !isNil && len(clock) == len(loggedClock)
}

func parseEvent(row *lenientcsv.Table) (e Event, err error) {
	if e.Action, err = parseAction(row.Cell(actionColumn)); err != nil {
		return e, cellError(row, actionColumn, err)
	}
	if e.Pointer, err = parseAddress(row.Cell(pointerColumn)); err != nil && e.Action != AllocateFailure {
		return e, cellError(row, pointerColumn, err)
	}
	if e.Size, err = row.Int(sizeColumn); err != nil {
		return e, err
	}
	if e.Stream, err = parseAddress(row.Cell(streamColumn)); err != nil {
		return e, cellError(row, streamColumn, err)
	}
	// Spreadsheets ruin these two most often, and a replay needs neither.
	e.Thread = uint64(row.IntOrZero(threadColumn))
	e.Time = parseClock(row.Cell(timeColumn))
	return e, nil
}

// cellError forgives the start of a word that the file stops in.
func cellError(row *lenientcsv.Table, column int, err error) error {
	text := strings.ToLower(row.Cell(column))
	startsWith := func(whole string) bool { return strings.HasPrefix(whole, text) }
	if row.EndsIn(column) && slices.ContainsFunc([]string{"0x", "(nil)", "nullptr", tracelog.Free, tracelog.AllocateFailure}, startsWith) {
		return lenientcsv.ErrCut
	}
	return row.CellError(column, err)
}

func parseAction(text string) (Action, error) {
	for action := Allocate; action <= AllocateFailure; action++ {
		if strings.EqualFold(text, action.String()) {
			return action, nil
		}
	}
	return 0, fmt.Errorf("is not %q, %q or %q", Allocate, Free, AllocateFailure)
}

// parseAddress reads a pointer as C and C++ libraries print it: 0x7f00, 00007F00, 0 or (nil).
func parseAddress(text string) (uint64, error) {
	text = strings.ToLower(text)
	if text == "(nil)" || text == "nullptr" {
		return 0, nil
	}
	address, err := strconv.ParseUint(strings.TrimPrefix(text, "0x"), 16, 64)
	if err != nil {
		return 0, errors.New("is not a 64-bit hexadecimal address, such as 0x7f00a000")
	}
	return address, nil
}

const loggedClock = "15:04:05.000000"

// parseClock reads H:MM:SS with any fraction, and gives 0 for anything else.
func parseClock(text string) time.Duration {
	clock, err := time.Parse(time.TimeOnly, text)
	if err != nil {
		return 0
	}
	return clock.Sub(time.Date(0, time.January, 1, 0, 0, 0, 0, time.UTC))
}
