package trace

import "github.com/gpumem/gpumem/internal/diag/tracelog"

const (
	actionColumn = iota
	pointerColumn
	sizeColumn
	streamColumn
	threadColumn
	timeColumn
)

var rmmLayout = layout{
	usual:    tracelog.Header,
	columns:  []string{"Action", "Pointer", "Size", "Stream", "Thread", "Time"},
	required: threadColumn,
	read:     readRMM,
}

func readRMM(rows *table) (*Trace, error) {
	t := &Trace{Format: "rmm"}
	return t, rows.each(func(line int) error {
		event, err := parseEvent(rows)
		event.Line = line
		t.Events = append(t.Events, event)
		return err
	})
}

func parseEvent(row *table) (e Event, err error) {
	if e.Action, err = parseAction(row.cell(actionColumn)); err != nil {
		return e, row.errCell(actionColumn, err)
	}
	if e.Pointer, err = parseAddress(row.cell(pointerColumn)); err != nil && e.Action != AllocateFailure {
		return e, row.errCell(pointerColumn, err)
	}
	if e.Size, err = row.count(sizeColumn); err != nil {
		return e, err
	}
	if e.Stream, err = parseAddress(row.cell(streamColumn)); err != nil {
		return e, row.errCell(streamColumn, err)
	}
	// Spreadsheets ruin these two most often, and a replay needs neither.
	threads := newCountParser(row.separator)
	if thread, err := threads.parse(row.cell(threadColumn)); err == nil {
		e.Thread = uint64(thread)
	}
	e.Time = parseClock(row.cell(timeColumn))
	return e, nil
}
