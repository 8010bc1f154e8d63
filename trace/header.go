package trace

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/tracelog"
)

// headerWindow is how many lines of titles and notes may come before the header.
const headerWindow = 100

// The columns. A replay needs those before threadColumn.
const (
	actionColumn = iota
	pointerColumn
	sizeColumn
	streamColumn
	threadColumn
	timeColumn
)

var columnNames = [...]string{"Action", "Pointer", "Size", "Stream", "Thread", "Time"}

// A header says how a log's rows are laid out.
type header struct {
	separator rune
	width     int
	position  [len(columnNames)]int // of each column in a row, or -1
}

// findHeader reads up to and including the header. Its error is about the line that came closest to being one.
func findHeader(in *lines) (header, error) {
	separators := []rune(",;\t|")
	closest, mostNames := &ParseError{Line: 1, Err: errors.New("the file is empty")}, -1
	for in.number <= headerWindow {
		raw, err := in.next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return header{}, err
		}
		line := string(raw)
		if clean(line) == "" {
			continue
		}
		if declared, ok := strings.CutPrefix(strings.ToLower(strings.Trim(line, `"`)), "sep="); ok && declared != "" {
			separators = append(separators, []rune(declared)[0])
		}
		for _, separator := range separators {
			h, names, err := parseHeader(line, separator)
			if err == nil {
				return h, nil
			}
			if names > mostNames {
				closest, mostNames = &ParseError{Line: in.number, Err: err}, names
			}
		}
	}
	return header{}, closest
}

// parseHeader also returns how many of the cells were names of columns.
func parseHeader(line string, separator rune) (h header, names int, err error) {
	cells, _ := newCSVReader(strings.NewReader(line), separator).Read() // a title need not be valid CSV
	h = header{separator: separator, width: len(cells)}
	var missing, repeated []string
	for column, name := range columnNames {
		isName := func(cell string) bool { return strings.EqualFold(clean(cell), name) }
		at := slices.IndexFunc(cells, isName)
		h.position[column] = at
		if at >= 0 {
			names++
			if slices.ContainsFunc(cells[at+1:], isName) {
				repeated = append(repeated, name)
			}
		} else if column < threadColumn {
			missing = append(missing, name)
		}
	}
	switch {
	case names == 0:
		err = fmt.Errorf("found %.60q where an allocation log has the header %s", line, tracelog.Header)
	case len(missing) > 0:
		err = fmt.Errorf("the header has no %s column; it should be %s", strings.Join(missing, " or "), tracelog.Header)
	case len(repeated) > 0:
		err = fmt.Errorf("the header has more than one %s column; remove or rename one", repeated[0])
	}
	return h, names, err
}

func newCSVReader(r io.Reader, separator rune) *csv.Reader {
	reader := csv.NewReader(r)
	reader.Comma = separator
	reader.FieldsPerRecord = -1
	reader.ReuseRecord = true
	reader.TrimLeadingSpace = separator != '\t' // it would swallow empty cells
	return reader
}

// cell returns a column's text in row, or "" if the log or the row lacks it.
func (h *header) cell(row []string, column int) string {
	if at := h.position[column]; at >= 0 && at < len(row) {
		return clean(row[at])
	}
	return ""
}
