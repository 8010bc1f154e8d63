package gpumem

import (
	"context"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/internal/ops"
)

// ReaderAt reads the buffer as [Download] does, in the order of s, until ctx ends.
func (b Buffer) ReaderAt(ctx context.Context, s *Stream) io.ReaderAt { return reader{ctx, s, b} }

// WriterAt writes the buffer as [Upload] does, in the order of s, until ctx ends. A write that would pass the end
// writes nothing.
func (b Buffer) WriterAt(ctx context.Context, s *Stream) io.WriterAt { return writer{ctx, s, b} }

type reader struct {
	ctx    context.Context //nolint:containedctx // io's methods take none.
	stream *Stream
	buf    Buffer
}

type writer reader

func (r reader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fail("read", fmt.Errorf("the offset %d is negative", offset))
	}
	start := int(min(offset, int64(r.buf.Len())))
	n := min(len(p), r.buf.Len()-start)
	view, err := r.buf.core().Slice(start, n)
	if err == nil {
		err = ops.Download(r.ctx, view, r.stream.core(), p[:n])
	}
	switch {
	case err != nil:
		return 0, fail("read", err)
	case n < len(p) || start == r.buf.Len():
		return n, io.EOF
	}
	return n, nil
}

func (w writer) WriteAt(p []byte, offset int64) (int, error) {
	view, err := w.buf.core().Slice(int(offset), len(p))
	if err == nil {
		err = ops.Upload(w.ctx, view, w.stream.core(), p)
	}
	if err != nil {
		return 0, fail("write", err)
	}
	return len(p), nil
}
