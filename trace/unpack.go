package trace

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/sniff"
)

// unpack returns the content of r, which may be gzipped.
func unpack(r io.Reader, limit int) (*bufio.Reader, error) {
	raw := bufio.NewReader(r)
	magic, err := raw.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	r = raw
	if sniff.Detect(magic) == sniff.Gzip {
		unzipped, err := gzip.NewReader(raw)
		if err != nil {
			return nil, explainGzip(err)
		}
		r = gzipReader{unzipped}
	}
	return bufio.NewReader(&cappedReader{source: r, limit: limit}), nil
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

var errTooLarge = errors.New("the log is larger than the limit")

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
		c.err = fmt.Errorf("%w of %s unpacked; split it", errTooLarge, bytesize.Format(c.limit))
	}
	return n, c.err
}
