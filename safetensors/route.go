package safetensors

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/transfer"
)

// route is one way in which one load reads one file. It counts the bytes, and names the file in errors.
type route struct {
	shard   *shard
	sharded bool
	method  ReadMethod
	reason  string
	open    rangeOpener    // nil if each piece of a tensor is a ReadAt of its own
	file    *transfer.File // nil in that case too
	bytes   atomic.Int64
}

// inRequests makes the route read through open, with neighbouring tensors in one request.
func (r *route) inRequests(open rangeOpener, style transfer.Style) *route {
	r.open, r.file = open, &transfer.File{Open: r.openRange, Style: style}
	return r
}

func (r *route) openRange(ctx context.Context, offset, size int64) (io.ReadCloser, error) {
	body, err := r.open(ctx, offset, size)
	if err != nil {
		return nil, r.inFile(withoutPath(err))
	}
	if r.method == Sequential {
		r.bytes.Add(offset)
	}
	return &routeBody{body, r, offset}, nil
}

func (r *route) inFile(err error) error {
	if err == nil || !r.sharded {
		return err
	}
	return fmt.Errorf("%s: %w", printable(r.shard.path), err)
}

// routeBody is a range that is being read. The loader reads only bytes that the header promises, so an end is an error.
type routeBody struct {
	io.ReadCloser
	route  *route
	offset int64
}

func (b *routeBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.offset += int64(n)
	b.route.bytes.Add(int64(n))
	return n, b.route.inFile(explainRead(err, b.offset))
}

// tensorReader reads pieces of one tensor, and names it in errors.
type tensorReader struct {
	ctx    context.Context //nolint:containedctx // It lasts for one load.
	route  *route
	tensor string
}

func (r tensorReader) ReadAt(p []byte, offset int64) (n int, err error) {
	if r.route.open != nil {
		err = r.route.open.readFull(r.ctx, p, offset)
	} else {
		err = readFull(r.route.shard.data, p, offset)
	}
	if err != nil {
		return 0, inTensor(r.tensor, r.route.inFile(err))
	}
	r.route.bytes.Add(int64(len(p)))
	return len(p), nil
}
