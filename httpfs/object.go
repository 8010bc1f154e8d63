package httpfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
)

// object is one version of a file on a server.
type object struct {
	client  *client
	address *url.URL
	version
	servesRanges bool
	elsewhere    bool                     // the first request was redirected to another origin
	resolved     atomic.Pointer[location] // where the redirects last led; nil once that has failed
}

// probe learns the version. It uses GET, since a signed URL is valid for one method.
func (o *object) probe(ctx context.Context) error {
	return o.client.retry(ctx, func() error {
		r, err := o.client.get(ctx, location{o.address, true}, question{size: 1})
		if err != nil {
			return err
		}
		defer r.discard()
		if r.StatusCode == http.StatusRequestedRangeNotSatisfiable && strings.HasSuffix(cmp.Or(r.Header.Get("Content-Range"), "/0"), "/0") {
			return nil // It has no first byte.
		}
		c, err := r.content()
		if err == nil && c.size < 0 {
			return fmt.Errorf("%s does not say how long the file is; check that the URL is that of the file, and not of a page about it", r.from.host())
		}
		o.version, o.servesRanges = c.version, !c.whole || c.size <= 1
		o.elsewhere = !r.from.trusted
		o.resolved.Store(new(r.from))
		return err
	})
}

// confirm fails unless the server still has this version.
func (o *object) confirm(ctx context.Context) error {
	return o.client.retry(ctx, func() error {
		r, _, err := o.request(ctx, 0, 1)
		if err != nil {
			return err
		}
		o.client.arrivals.Add(1) // The requests that a busy server refuses meanwhile keep their tries.
		if r.StatusCode == http.StatusPartialContent {
			r.discard()
		} else {
			r.close() // Its body may be the whole file.
		}
		return nil
	})
}

// request returns a reply whose next byte is the one at offset, and how many of the size bytes it has.
func (o *object) request(ctx context.Context, offset, size int64) (*reply, int64, error) {
	r, err := o.get(ctx, offset, size)
	if err != nil {
		return nil, 0, err
	}
	end, err := o.accept(r, offset)
	if err != nil {
		r.discard()
		return nil, 0, err
	}
	o.resolved.Store(new(r.from))
	return r, min(size, end-offset), nil
}

// get goes straight to where the redirects last led, and follows them anew if that fails, as a signed URL will in time.
func (o *object) get(ctx context.Context, offset, size int64) (*reply, error) {
	if at := o.resolved.Load(); at != nil {
		r, err := o.client.get(ctx, *at, question{offset: offset, size: size, conditions: o.conditions()})
		if at.url == o.address || err == nil && (r.StatusCode < 400 || r.StatusCode == http.StatusPreconditionFailed) {
			return r, err
		}
		o.resolved.CompareAndSwap(at, nil)
		if err != nil || r.StatusCode == http.StatusTooManyRequests || r.StatusCode >= 500 {
			return r, err // The next try comes after a wait.
		}
		r.discard()
	}
	return o.client.get(ctx, location{o.address, true}, question{offset: offset, size: size, expectsRedirect: o.elsewhere})
}

// accept checks that r has the byte at offset of this version, reads up to there, and returns where its bytes end.
func (o *object) accept(r *reply, offset int64) (end int64, err error) {
	if r.StatusCode == http.StatusPreconditionFailed || r.StatusCode == http.StatusRequestedRangeNotSatisfiable {
		return 0, ErrChanged
	}
	c, err := r.content()
	switch {
	case err != nil:
		return 0, err
	case !o.matches(c.version):
		return 0, ErrChanged
	case !o.comparesWith(c.version):
		return 0, transient{error: errors.New(r.from.host() + " sent something that it does not identify as the file")}
	case c.whole && o.servesRanges && offset > 0: // Reading up to each range would fetch the file many times over.
		return 0, transient{error: errors.New(r.from.host() + " has stopped serving ranges")}
	case c.whole:
		c.end = o.size
	case offset < c.start || offset >= c.end || offset-c.start > longestRange: // A cache may round a range out to its blocks.
		return 0, fmt.Errorf("%s sent bytes %d to %d when asked for those from %d", r.from.host(), c.start, c.end-1, offset)
	}
	_, err = io.CopyN(io.Discard, r, offset-c.start)
	return c.end, err
}
