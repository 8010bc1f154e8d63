package gpumem

import (
	"context"
	"io"

	"github.com/gpumem/gpumem/internal/ops"
)

// UploadFrom fills b with the bytes of src from offset, in the order of s. Several goroutines read src at once,
// straight into pinned memory. As with [Upload], the copy may not have landed on return, but src is no longer in
// use, cancelled or not. If src ends too soon the error wraps [io.ErrUnexpectedEOF]. After an error, some of b may
// have been written.
func (b Buffer) UploadFrom(ctx context.Context, s *Stream, src io.ReaderAt, offset int64) error {
	one := func(yield func(ops.LoadItem, error) bool) {
		yield(ops.LoadItem{Dst: b.core(), Src: src, Offset: offset}, nil)
	}
	return fail("upload", ops.Load(ctx, s.core(), one, nil))
}
