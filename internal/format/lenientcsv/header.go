package lenientcsv

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

// headerWindow is how many lines of titles and notes may come before the header.
const headerWindow = 100

// Layout is a kind of CSV file, known by the names of its columns.
type Layout struct {
	Name     string   // for messages
	Header   string   // as it is usually written, for messages
	Columns  []string // a Table takes indexes in this list, whatever the order in the file
	Required int      // how many of the first Columns a file must have

	OtherHeaders []string            // that programs also write
	Aliases      map[string][]string // names that count for a column if its own is missing
}

// A header says how a file's rows are laid out.
type header struct {
	*Layout
	separator rune
	width     int
	position  []int    // of each column in a row, or -1
	names     []string // of each column, as in Columns or Aliases
	cutLine   int      // of a header or row that the file stops in, or 0
}

// findHeader reads up to and including the header. Its error is about the line that came closest to being one.
func findHeader(in *lines, what string, layouts []*Layout) (header, error) {
	separators := []rune(",;\t|")
	closest, mostNames := &Error{Line: 1, Err: errors.New("the file is empty")}, -1
	for in.number <= headerWindow {
		raw, err := in.next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return header{}, err
		}
		line := string(raw)
		if trimCell(line) == "" {
			continue
		}
		if declared, ok := strings.CutPrefix(strings.ToLower(strings.Trim(line, `"`)), "sep="); ok && declared != "" {
			separators = append(separators, []rune(declared)[0])
		}
		for _, separator := range separators {
			cells, _ := newCSVReader(strings.NewReader(line), separator).Read() // a title need not be valid CSV
			for _, candidate := range layouts {
				h := header{Layout: candidate, separator: separator, width: len(cells)}
				names, err := h.locate(cells)
				if err == nil {
					return h, nil
				}
				if names > mostNames {
					if names == 0 {
						err = errNoHeader(line, what, layouts)
					}
					closest, mostNames = &Error{Line: in.number, Err: err}, names
				}
			}
		}
		for _, candidate := range layouts {
			if in.unended && in.number == 1 && candidate.startsHeader(line) {
				return header{Layout: candidate, separator: ',', cutLine: in.number}, nil
			}
		}
	}
	if in.early {
		closest.Err = fmt.Errorf("the file is cut short before the end of a header: %w", closest.Err)
	}
	return header{}, closest
}

// locate finds the columns among the cells of a line, and returns how many it found.
func (h *header) locate(cells []string) (names int, err error) {
	var missing, repeated []string
	for column, name := range h.Columns {
		isName := func(cell string) bool { return strings.EqualFold(trimCell(cell), name) }
		at := slices.IndexFunc(cells, isName)
		for _, alias := range h.Aliases[name] {
			if at < 0 {
				name = alias
				at = slices.IndexFunc(cells, isName)
			}
		}
		if at < 0 {
			name = h.Columns[column]
		}
		h.position, h.names = append(h.position, at), append(h.names, name)
		if at >= 0 {
			names++
			if slices.ContainsFunc(cells[at+1:], isName) {
				repeated = append(repeated, name)
			}
		} else if column < h.Required {
			missing = append(missing, name)
		}
	}
	switch {
	case len(missing) > 0:
		err = fmt.Errorf("the header has no %s column; it should be %s", strings.Join(missing, " or "), h.Header)
	case len(repeated) > 0:
		err = fmt.Errorf("the header has more than one %s column; remove or rename one", repeated[0])
	}
	return names, err
}

func errNoHeader(line, what string, layouts []*Layout) error {
	var headers []string
	for _, l := range layouts {
		headers = append(headers, display.WithReason(l.Header, l.Name))
	}
	return fmt.Errorf("found %.60q where %s has the header %s", line, what, strings.Join(headers, " or "))
}

func newCSVReader(r io.Reader, separator rune) *csv.Reader {
	reader := csv.NewReader(r)
	reader.Comma = separator
	reader.FieldsPerRecord = -1
	reader.ReuseRecord = true
	reader.TrimLeadingSpace = separator != '\t' // it would swallow empty cells
	return reader
}
