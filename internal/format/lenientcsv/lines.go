package lenientcsv

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// lines turns text in any common encoding, with any line ends, into counted and bounded lines of UTF-8.
type lines struct {
	scanner *bufio.Scanner
	limits  Limits
	number  int // of the line read last

	unended bool // that line is the last, and has no line end
	closed  bool // but it ends in a quote or a Ctrl-Z, so its last cell is whole
	early   bool // the input is known to stop before its end

	rowStart int // the first line of the current row, or 0 between rows
	rowBytes int
	unread   bytes.Buffer
}

func newLines(content *bufio.Reader, limits Limits) *lines {
	scanner := bufio.NewScanner(toUTF8(content))
	scanner.Buffer(nil, limits.RowBytes+len("\r\n"))
	l := &lines{scanner: scanner, limits: limits}
	scanner.Split(l.split)
	return l
}

// toUTF8 goes by the byte-order mark or, without one, by the zero byte in UTF-16's form of an ASCII character.
func toUTF8(content *bufio.Reader) io.Reader {
	var fallback transform.Transformer = transform.Nop
	if start, _ := content.Peek(2); len(start) == 2 {
		switch {
		case start[0] != 0 && start[1] == 0:
			fallback = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewDecoder()
		case start[0] == 0 && start[1] != 0:
			fallback = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewDecoder()
		}
	}
	return transform.NewReader(content, unicode.BOMOverride(fallback))
}

// split is a bufio.SplitFunc for lines that end in LF, CR LF or CR.
func (l *lines) split(data []byte, atEOF bool) (advance int, line []byte, err error) {
	for i, c := range data {
		switch {
		case c != '\n' && c != '\r':
			continue
		case c == '\r' && i+1 == len(data) && !atEOF:
			return 0, nil, nil
		case bytes.HasPrefix(data[i:], []byte("\r\n")):
			return i + 2, data[:i], nil
		}
		return i + 1, data[:i], nil
	}
	if atEOF && len(data) > 0 {
		// A machine's crash leaves zeros where data had not reached the disk, and half a UTF-16 unit decodes to U+FFFD.
		line = bytes.TrimSuffix(bytes.TrimRight(data, "\x00"), []byte("\ufffd"))
		l.unended, l.early = true, l.early || len(line) < len(data)
		l.closed = bytes.HasSuffix(line, []byte(`"`)) || bytes.HasSuffix(line, []byte("\x1a"))
		return len(data), line, nil
	}
	return 0, nil, nil
}

// next returns the next line, io.EOF or an *Error.
func (l *lines) next() ([]byte, error) {
	more := l.scanner.Scan()
	// After a failed read the scanner still hands out the broken last line, which would hide the real fault.
	err := l.scanner.Err()
	if errors.Is(err, io.ErrUnexpectedEOF) && (more || l.number > 0) {
		l.early, err = true, nil
	}
	switch {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, &Error{Line: l.number + 1, Err: l.errLongRow()}
	case err != nil:
		return nil, &Error{Line: l.number + 1, Err: err}
	case !more:
		return nil, io.EOF
	}
	if l.number++; l.number > l.limits.Lines {
		return nil, &Error{Line: l.number, Err: TooManyLines(l.limits.Lines)}
	}
	return l.scanner.Bytes(), nil
}

// TooManyLines is the fault of a file that is past Limits.Lines.
func TooManyLines(limit int) error {
	return fmt.Errorf("the log is longer than the limit of %d lines; split it", limit)
}

// endRow makes the next line the start of a row. A quoted cell can stretch a row over several lines.
func (l *lines) endRow() { l.rowStart, l.rowBytes = 0, 0 }

// Read feeds a CSV reader. It gives at most one line, so that the reader cannot run ahead of the count.
func (l *lines) Read(p []byte) (int, error) {
	for l.unread.Len() == 0 {
		line, err := l.next()
		if err != nil {
			return 0, err
		}
		if l.rowStart == 0 {
			if len(line) == 0 {
				continue
			}
			l.rowStart = l.number
		}
		if l.rowBytes+len(line) > l.limits.RowBytes {
			return 0, &Error{Line: l.rowStart, Err: l.errLongRow()}
		}
		l.rowBytes += len(line) + 1
		l.unread.Write(line)
		l.unread.WriteByte('\n')
	}
	return l.unread.Read(p)
}

func (l *lines) errLongRow() error {
	return fmt.Errorf("the row is longer than the limit of %s; is a quote left open, or is this not a log?", bytesize.Format(l.limits.RowBytes))
}
