package trace

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/lenientcsv"
	"github.com/gpumem/gpumem/internal/format/pickle"
	"github.com/gpumem/gpumem/internal/format/sniff"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// limits bound the time and memory that a file can cost.
type limits struct {
	rowBytes int
	lines    int
	unpacked int
	frames   int // in the distinct stacks of a snapshot
	pickle   pickle.Limits
}

const mostDevices = 256

var defaultLimits = limits{
	rowBytes: 64 * bytesize.KiB, lines: 50_000_000, unpacked: 4 * bytesize.GiB, frames: 50_000_000,
	pickle: pickle.Limits{Depth: 32, String: bytesize.MiB, Keys: 256, Items: 50_000_000, Memory: 4 * bytesize.GiB},
}

// ReadOption is a setting of [Read] and [ReadFile].
type ReadOption func(*readSettings)

type readSettings struct {
	device *int
	packed bool
}

// WithPacking keeps the events packed, at about 10 bytes each instead of 64. The trace's Events is then nil: use
// [Trace.Len] and [Trace.Event].
func WithPacking() ReadOption {
	return func(s *readSettings) { s.packed = true }
}

// WithSnapshotDevice reads that device of a PyTorch snapshot, rather than the one with the longest history. The other
// formats have no devices, so it is an error for them.
func WithSnapshotDevice(index int) ReadOption {
	return func(s *readSettings) { s.device = &index }
}

// Read reads an RMM log, a PyTorch memory snapshot or a minimalloc CSV, plain or gzipped, and tells which by the content.
// A CSV file may have been saved again by a spreadsheet or by Windows; a malformed one gives a [*ParseError]. A snapshot
// is read as plain data, and nothing in it is run.
//
// A CSV file that is cut off, gzipped or not, gives its whole rows and a note.
//
// It refuses more than 4 GiB after unpacking, and a CSV file with a row of more than 64 KiB or more than 50 million
// lines. It refuses a snapshot with more than 32 levels of nesting, 1 MiB in a string, 256 keys in a dictionary,
// 50 million items in a list, 50 million frames in its distinct stacks, 256 devices, or decoded data of more than
// 4 GiB, or of more than 16 MiB plus 8 times the bytes read so far.
func Read(r io.Reader, opts ...ReadOption) (*Trace, error) {
	t, err := read(r, defaultLimits, opts...)
	if err != nil {
		return nil, fmt.Errorf("trace: %w", err)
	}
	return t, nil
}

// ReadFile is [Read] for the file at path, whose name plays no part in telling its format.
func ReadFile(path string, opts ...ReadOption) (*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("trace: %w", err)
	}
	defer file.Close()
	t, err := read(file, defaultLimits, opts...)
	if err != nil {
		return nil, fmt.Errorf("trace: %s: %w", path, err)
	}
	return t, nil
}

func read(r io.Reader, most limits, opts ...ReadOption) (*Trace, error) {
	if r == nil {
		return nil, errors.New("the reader is nil")
	}
	settings := callargs.Apply(readSettings{}, opts)
	if err := refuseOversize(r, most); err != nil {
		return nil, err
	}
	content, err := unpack(r, most.unpacked)
	if err != nil {
		return nil, err
	}
	head, _ := content.Peek(sniff.HeadSize) // cappedReader repeats an error on the next read
	var t *Trace
	switch format := sniff.Detect(head); {
	case wrongFormats[format] != "":
		err = fmt.Errorf("this is not an allocation log: the file is %s", wrongFormats[format])
	case format == sniff.Pickle2 || format == sniff.Pickle3To5:
		t, err = readSnapshot(content, most, settings)
	case settings.device != nil:
		err = fmt.Errorf("device %d was asked for, but the file is not a PyTorch snapshot", *settings.device)
	default:
		t, err = readCSV(content, most)
	}
	if err != nil {
		return nil, err
	}
	if t.plan, err = makePlan(t); err != nil {
		return nil, err
	}
	if !settings.packed {
		t.unpack()
	}
	return t, nil
}

func readCSV(content *bufio.Reader, most limits) (t *Trace, err error) {
	csvLimits := lenientcsv.Limits{RowBytes: most.rowBytes, Lines: most.lines}
	rows, err := lenientcsv.Open(content, csvLimits, "an allocation log", &rmmLayout, &minimallocLayout)
	switch {
	case err != nil:
	case rows.Layout == &rmmLayout:
		t, err = readRMM(rows)
	default:
		t, err = readMinimalloc(rows)
	}
	if fault, ok := errors.AsType[*lenientcsv.Error](err); ok {
		return nil, &ParseError{Line: fault.Line, Err: fault.Err}
	}
	if err != nil {
		return nil, err
	}
	switch cut := rows.Cut(); {
	case cut.Line > 0:
		t.notef("The log is cut off in line %d, which is left out.", cut.Line)
	case cut.Early:
		t.notef("The log is cut off. These are the rows before the cut.")
	}
	return t, nil
}

// noteOpenEnd warns of a row that is kept although the file stops in one of its cells. Refusing it would refuse every
// file that an editor saved without a last line end.
func (t *Trace) noteOpenEnd(row *lenientcsv.Table, line int, columns ...int) {
	for _, column := range columns {
		if row.EndsIn(column) {
			t.notef("Line %d has no line end. If the file was cut off there, its %s %.40q is incomplete.", line, row.ColumnName(column), row.Cell(column))
		}
	}
}

// wrongFormats describes the files that people mistake for a log, and what to do about each.
var wrongFormats = map[sniff.Format]string{
	sniff.Zip:     "a zip archive or a spreadsheet; extract the log, or save the sheet as CSV",
	sniff.OLE:     "an Excel workbook; save the sheet as CSV",
	sniff.Gzip:    "gzipped twice; unpack it first",
	sniff.Zstd:    "compressed with zstd; unpack it first",
	sniff.XZ:      "compressed with xz; unpack it first",
	sniff.Bzip2:   "compressed with bzip2; unpack it first",
	sniff.Pickle0: "a pickle of protocol 0; dump it again with protocol 2 or later",
	sniff.Pickle1: "a pickle of protocol 1; dump it again with protocol 2 or later",
}
