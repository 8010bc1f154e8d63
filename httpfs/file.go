package httpfs

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"path"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// longestRange takes several times as long to send as a store takes to answer, and still divides a model finely.
const longestRange = 16 * bytesize.MiB

// file holds no connection except during a read. ReadAt and ReadRange may be called from several goroutines.
type file struct {
	ctx    context.Context //nolint:containedctx // The methods of fs.File take none.
	name   string
	object *object
	closed atomic.Bool

	// for Read and Seek
	offset int64
	rest   io.ReadCloser
}

func (f *file) Stat() (fs.FileInfo, error) {
	return info{name: path.Base(f.name), size: f.object.size, modified: f.object.modified, mode: 0o444}, nil
}

// RangeLimits, ReadRange and CheckUnchanged are what package safetensors looks for, to read long ranges at once.
func (f *file) RangeLimits() (size int64, parallel int) {
	if f.object.servesRanges {
		size = longestRange
	}
	return size, f.object.client.connections
}

func (f *file) ReadRange(ctx context.Context, offset, size int64) (io.ReadCloser, error) {
	if err := f.checkCall(ctx); err != nil {
		return nil, err
	}
	if offset < 0 || size < 0 {
		return nil, fmt.Errorf("%w: the offset or the size is negative", fs.ErrInvalid)
	}
	return &rangeReader{ctx: ctx, object: f.object, offset: offset, end: offset + min(size, f.object.size-offset)}, nil
}

func (f *file) CheckUnchanged(ctx context.Context) error {
	if err := f.checkCall(ctx); err != nil {
		return err
	}
	return f.object.confirm(ctx)
}

func (f *file) checkCall(ctx context.Context) error {
	err := callargs.CheckContext(ctx)
	if err == nil && f.closed.Load() {
		return fs.ErrClosed
	}
	return err
}

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	body, err := f.ReadRange(f.ctx, offset, int64(len(p)))
	if err != nil {
		return 0, err
	}
	defer body.Close()
	n, err := io.ReadFull(body, p)
	if err != nil && offset+int64(n) >= f.object.size {
		err = io.EOF
	}
	return n, err
}

func (f *file) Read(p []byte) (n int, err error) {
	if f.rest == nil {
		if f.rest, err = f.ReadRange(f.ctx, f.offset, f.object.size); err != nil {
			return 0, err
		}
	}
	n, err = f.rest.Read(p)
	f.offset += int64(n)
	return n, err
}

func (f *file) Seek(offset int64, whence int) (int64, error) {
	switch whence {
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		offset += f.object.size
	}
	if offset < 0 || whence < io.SeekStart || whence > io.SeekEnd {
		return 0, fmt.Errorf("%w: a seek to before the start, or from an unknown place", fs.ErrInvalid)
	}
	if offset != f.offset && f.rest != nil {
		f.rest.Close()
		f.rest = nil
	}
	f.offset = offset
	return offset, nil
}

func (f *file) Close() error {
	if !f.closed.Swap(true) && f.rest != nil {
		f.rest.Close()
	}
	return nil
}

// top is the folder itself.
type top struct{}

func (top) Stat() (fs.FileInfo, error) { return info{name: ".", mode: fs.ModeDir | 0o555}, nil }
func (top) Read([]byte) (int, error)   { return 0, fmt.Errorf("%w: it is a folder", fs.ErrInvalid) }
func (top) Close() error               { return nil }

type info struct {
	name     string
	size     int64
	mode     fs.FileMode
	modified time.Time
}

func (i info) Name() string       { return i.name }
func (i info) Size() int64        { return i.size }
func (i info) Mode() fs.FileMode  { return i.mode }
func (i info) ModTime() time.Time { return i.modified }
func (i info) IsDir() bool        { return i.mode.IsDir() }
func (i info) Sys() any           { return nil }
