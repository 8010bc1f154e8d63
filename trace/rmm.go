package trace

import (
	"errors"
	"fmt"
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
	t := &Trace{Format: "rmm"}
	return t, rows.Each(func(line int) error {
		event, err := parseEvent(rows)
		event.Line = line
		t.Events = append(t.Events, event)
		return err
	})
}

func parseEvent(row *lenientcsv.Table) (e Event, err error) {
	if e.Action, err = parseAction(row.Cell(actionColumn)); err != nil {
		return e, row.CellError(actionColumn, err)
	}
	if e.Pointer, err = parseAddress(row.Cell(pointerColumn)); err != nil && e.Action != AllocateFailure {
		return e, row.CellError(pointerColumn, err)
	}
	if e.Size, err = row.Int(sizeColumn); err != nil {
		return e, err
	}
	if e.Stream, err = parseAddress(row.Cell(streamColumn)); err != nil {
		return e, row.CellError(streamColumn, err)
	}
	// Spreadsheets ruin these two most often, and a replay needs neither.
	e.Thread = uint64(row.IntOrZero(threadColumn))
	e.Time = parseClock(row.Cell(timeColumn))
	return e, nil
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

// parseClock reads H:MM:SS with any fraction, and gives 0 for anything else.
func parseClock(text string) time.Duration {
	clock, err := time.Parse(time.TimeOnly, text)
	if err != nil {
		return 0
	}
	return clock.Sub(time.Date(0, time.January, 1, 0, 0, 0, 0, time.UTC))
}
