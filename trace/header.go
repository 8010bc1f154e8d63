package trace

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// headerWindow is how many lines of titles and notes may come before the header.
const headerWindow = 100

// A layout is a kind of CSV file, known by the names of its columns.
type layout struct {
	usual    string // its header, for messages
	columns  []string
	required int // how many of the first columns
	read     func(*table) (*Trace, error)
}

var layouts = []*layout{&rmmLayout, &minimallocLayout}

// A header says how a file's rows are laid out.
type header struct {
	*layout
	separator rune
	width     int
	position  []int // of each column in a row, or -1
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
			cells, _ := newCSVReader(strings.NewReader(line), separator).Read() // a title need not be valid CSV
			for _, candidate := range layouts {
				h := header{layout: candidate, separator: separator, width: len(cells)}
				names, err := h.locate(cells, line)
				if err == nil {
					return h, nil
				}
				if names > mostNames {
					closest, mostNames = &ParseError{Line: in.number, Err: err}, names
				}
			}
		}
	}
	return header{}, closest
}

// locate finds the columns among the cells of a line, and returns how many it found.
func (h *header) locate(cells []string, line string) (names int, err error) {
	var missing, repeated []string
	for column, name := range h.columns {
		isName := func(cell string) bool { return strings.EqualFold(clean(cell), name) }
		at := slices.IndexFunc(cells, isName)
		h.position = append(h.position, at)
		if at >= 0 {
			names++
			if slices.ContainsFunc(cells[at+1:], isName) {
				repeated = append(repeated, name)
			}
		} else if column < h.required {
			missing = append(missing, name)
		}
	}
	switch {
	case names == 0:
		err = fmt.Errorf("found %.60q where an allocation log has the header %s (RMM) or %s (minimalloc)",
			line, rmmLayout.usual, minimallocLayout.usual)
	case len(missing) > 0:
		err = fmt.Errorf("the header has no %s column; it should be %s", strings.Join(missing, " or "), h.usual)
	case len(repeated) > 0:
		err = fmt.Errorf("the header has more than one %s column; remove or rename one", repeated[0])
	}
	return names, err
}

func newCSVReader(r io.Reader, separator rune) *csv.Reader {
	reader := csv.NewReader(r)
	reader.Comma = separator
	reader.FieldsPerRecord = -1
	reader.ReuseRecord = true
	reader.TrimLeadingSpace = separator != '\t' // it would swallow empty cells
	return reader
}
