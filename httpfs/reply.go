package httpfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"
)

var errStalled = errors.New("the server stalled")

// reply is a response whose request is cancelled if the server stalls.
type reply struct {
	*http.Response
	from     location
	client   *client
	ctx      context.Context //nolint:containedctx // It lasts for one request.
	cancel   context.CancelCauseFunc
	watchdog *time.Timer // runs only while the server is awaited
}

func (c *client) send(ctx context.Context, to location, header http.Header) (r *reply, err error) {
	r = &reply{from: to, client: c}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	r.watchdog = time.AfterFunc(c.stall, func() { r.cancel(errStalled) })
	defer r.watchdog.Stop()
	request := &http.Request{Method: http.MethodGet, URL: to.url, Header: header}
	if r.Response, err = c.transport.RoundTrip(request.WithContext(r.ctx)); err != nil {
		err = r.explain("no answer from", err)
		r.cancel(nil)
		return nil, err
	}
	return r, nil
}

func (r *reply) explain(what string, err error) error {
	if errors.Is(context.Cause(r.ctx), errStalled) {
		return transient{error: fmt.Errorf("%s stalled: it sent nothing for %v", r.from.host(), r.client.stall)}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the connection ended early") // With EOF in it, this would pass for the end of the file.
	}
	text := fmt.Sprintf("%s %s: %s", what, r.from.host(), r.client.redact(err.Error()))
	if r.client.isLasting(err) {
		return redactedError{text, err}
	}
	return transient{error: redactedError{text, err}}
}

// Read is for bytes that the server has promised, so the end of the body is an error too.
func (r *reply) Read(p []byte) (int, error) {
	r.watchdog.Reset(r.client.stall)
	defer r.watchdog.Stop()
	n, err := r.Body.Read(p)
	if n > 0 || err == nil {
		return n, nil // Any error comes again.
	}
	return 0, r.explain("a reply was cut short by", err)
}

func (r *reply) isRedirect() bool {
	return slices.Contains([]int{301, 302, 303, 307, 308}, r.StatusCode)
}

// discard reads what is left of a short body, so that its connection can serve again, and closes it.
func (r *reply) discard() {
	const most, patience = 16 << 10, 100 * time.Millisecond
	r.watchdog.Reset(patience)
	_, _ = io.CopyN(io.Discard, r.Body, most) // A failure only costs the connection.
	r.close()
}

func (r *reply) close() {
	r.watchdog.Stop()
	r.Body.Close()
	r.cancel(nil)
}
