package trace

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/gpumem/gpumem/internal/bytesize"
)

// limits bound the time and memory that a file can cost.
type limits struct {
	rowBytes int
	lines    int
	unpacked int
}

var defaultLimits = limits{rowBytes: 64 * bytesize.KiB, lines: 50_000_000, unpacked: 4 * bytesize.GiB}

// Read reads an RMM log, plain or gzipped, as RMM wrote it or as a spreadsheet or Windows saved it again.
// A malformed log gives a [*ParseError].
//
// It refuses a row of more than 64 KiB, more than 50 million lines, and more than 4 GiB after unpacking.
func Read(r io.Reader) (*Trace, error) {
	t, err := read(r, defaultLimits)
	if err != nil {
		return nil, fmt.Errorf("trace: %w", err)
	}
	return t, nil
}

// ReadFile is [Read] for the file at path, whose name plays no part in telling its format.
func ReadFile(path string) (*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("trace: %w", err)
	}
	defer file.Close()
	t, err := read(file, defaultLimits)
	if err != nil {
		return nil, fmt.Errorf("trace: %s: %w", path, err)
	}
	return t, nil
}

func read(r io.Reader, most limits) (*Trace, error) {
	content, err := unpack(r, most.unpacked)
	if err != nil {
		return nil, err
	}
	if err := refuseArchive(content); err != nil {
		return nil, err
	}
	t, err := readRMM(newLines(content, most))
	if err != nil {
		return nil, err
	}
	if _, err := newPlan(t); err != nil {
		return nil, err
	}
	return t, nil
}

// unpack returns the content of r, which may be gzipped.
func unpack(r io.Reader, limit int) (*bufio.Reader, error) {
	raw := bufio.NewReader(r)
	magic, err := raw.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	r = raw
	if string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(raw)
		if err != nil {
			return nil, explainGzip(err)
		}
		r = gzipReader{unzipped}
	}
	return bufio.NewReader(&cappedReader{source: r, limit: limit}), nil
}

var archives = []struct{ magic, advice string }{
	{"PK\x03\x04", "a zip archive or a spreadsheet; extract the log, or save the sheet as CSV"},
	{"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"},
	{"\x1f\x8b", "gzipped twice; unpack it first"},
	{"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
	{"\xfd7zXZ", "compressed with xz; unpack it first"},
	{"BZh9", "compressed with bzip2; unpack it first"},
}

func refuseArchive(content *bufio.Reader) error {
	start, _ := content.Peek(8) // cappedReader repeats an error on the next read
	for _, archive := range archives {
		if bytes.HasPrefix(start, []byte(archive.magic)) {
			return fmt.Errorf("this is not an allocation log: the file is %s", archive.advice)
		}
	}
	return nil
}

type gzipReader struct{ source *gzip.Reader }

func (g gzipReader) Read(p []byte) (int, error) {
	n, err := g.source.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = explainGzip(err)
	}
	return n, err
}

func explainGzip(err error) error {
	return fmt.Errorf("the gzip data is cut short or damaged: %w", err)
}

// A cappedReader fails, where io.LimitReader would pretend that the input had ended. Its first error is final.
type cappedReader struct {
	source      io.Reader
	limit, used int
	err         error
}

func (c *cappedReader) Read(p []byte) (n int, err error) {
	if c.err != nil {
		return 0, c.err
	}
	n, c.err = c.source.Read(p)
	if c.used += n; c.used > c.limit {
		c.err = fmt.Errorf("the log is larger than the limit of %s unpacked; split it", bytesize.Format(c.limit))
	}
	return n, c.err
}
