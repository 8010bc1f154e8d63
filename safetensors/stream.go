package safetensors

import (
	"context"
	"errors"
	"io"
	"io/fs"
)

// streamFile is a file without ReadAt. Each range opens it anew, and seeks to its start or else reads up to there.
type streamFile struct {
	knownFile
	seeks bool
}

// canSeek tries, since a wrapper may have the method whatever it wraps.
func canSeek(file fs.File) bool {
	seeker, ok := file.(io.Seeker)
	if !ok {
		return false
	}
	at, err := seeker.Seek(1, io.SeekStart)
	return err == nil && at == 1
}

func (f *streamFile) readRange(ctx context.Context, offset, _ int64) (io.ReadCloser, error) {
	file, err := f.reopen()
	if err != nil {
		return nil, err
	}
	if seeker, ok := file.(io.Seeker); ok && f.seeks {
		_, err = seeker.Seek(offset, io.SeekStart)
	} else {
		err = skip(ctx, file, offset)
	}
	if err != nil {
		file.Close()
		return nil, withoutPath(err)
	}
	return &checkedEnd{file, f.identity.Size() - offset}, nil
}

// checkedEnd asks for more after a file's last byte, which is when an archive reports a wrong checksum.
type checkedEnd struct {
	io.ReadCloser
	left int64
}

func (c *checkedEnd) Read(p []byte) (int, error) {
	n, err := c.ReadCloser.Read(p)
	if c.left -= int64(n); c.left == 0 && err == nil {
		_, err = c.ReadCloser.Read(make([]byte, 1))
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err // With bytes beside it, io.ReadFull would drop it.
	}
	return n, err
}

func skip(ctx context.Context, r io.Reader, size int64) error {
	const step = 1 << 20
	for at := int64(0); at < size && ctx.Err() == nil; at += step {
		if n, err := io.CopyN(io.Discard, r, min(step, size-at)); err != nil {
			return explainRead(err, at+n)
		}
	}
	return ctx.Err()
}

func (f *streamFile) ReadAt(p []byte, offset int64) (int, error) {
	if err := rangeOpener(f.readRange).readFull(context.Background(), p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

// rangeOpener starts to read size bytes of a file.
type rangeOpener func(ctx context.Context, offset, size int64) (io.ReadCloser, error)

func sectionsOf(r io.ReaderAt) rangeOpener {
	return func(_ context.Context, offset, size int64) (io.ReadCloser, error) {
		return io.NopCloser(io.NewSectionReader(r, offset, size)), nil
	}
}

func (open rangeOpener) readFull(ctx context.Context, p []byte, offset int64) error {
	body, err := open(ctx, offset, int64(len(p)))
	if err != nil {
		return err
	}
	defer body.Close()
	n, err := io.ReadFull(body, p)
	return explainRead(err, offset+int64(n))
}
