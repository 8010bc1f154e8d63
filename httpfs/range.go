package httpfs

import (
	"context"
	"io"
	"io/fs"
)

// rangeReader reads an object from offset to end, in as many requests as that takes.
type rangeReader struct {
	ctx         context.Context //nolint:containedctx // Read takes none.
	object      *object
	offset, end int64
	reply       *reply // nil between requests
	left        int64  // what is wanted of it
	closed      bool
}

func (r *rangeReader) Read(p []byte) (n int, err error) {
	switch {
	case r.closed:
		return 0, fs.ErrClosed
	case r.offset >= r.end:
		return 0, io.EOF
	case len(p) == 0:
		return 0, nil
	}
	// A reply that has brought some bytes is resumed at once, and with all of its retries.
	if r.reply != nil {
		if n, err = r.readReply(p); err == nil {
			return n, nil
		}
	}
	err = r.object.client.retry(r.ctx, func() (err error) {
		if r.reply, r.left, err = r.object.request(r.ctx, r.offset, r.end-r.offset); err == nil {
			n, err = r.readReply(p)
		}
		return err
	})
	return n, err
}

// readReply returns some bytes or an error. It drops a reply that has failed or has no more to give.
func (r *rangeReader) readReply(p []byte) (int, error) {
	n, err := io.ReadAtLeast(r.reply, p[:min(int64(len(p)), r.left)], 1)
	if r.offset, r.left = r.offset+int64(n), r.left-int64(n); n > 0 {
		r.object.client.arrivals.Add(1)
	}
	if err != nil || r.left == 0 {
		r.reply.discard()
		r.reply = nil
	}
	return n, err
}

func (r *rangeReader) Close() error {
	if r.reply != nil {
		r.reply.close()
	}
	r.reply, r.closed = nil, true
	return nil
}
