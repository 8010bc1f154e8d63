package httpfs

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"
)

const mostRedirects = 10

// client sends requests and follows their redirects. http.Client would pass headers on to other ports and subdomains,
// put a signed URL in the Referer, and quote URLs in its errors.
type client struct {
	*settings                 // behind a pointer of its own, where no verb of package fmt reaches
	own       *http.Transport // nil if the transport is the user's
	reached   atomic.Bool     // some server has answered
	arrivals  atomic.Int64    // counts the reads that have brought bytes of a file
}

func newClient(s settings, user *url.Userinfo) (*client, error) {
	if err := s.check(); err != nil {
		return nil, fmt.Errorf("%w: %w", fs.ErrInvalid, err)
	}
	if user != nil && s.header.Get("Authorization") == "" {
		password, _ := user.Password()
		(&http.Request{Header: s.header}).SetBasicAuth(user.Username(), password)
	}
	c := &client{settings: &s}
	switch given := s.transport.(type) {
	case nil:
		c.own = &http.Transport{Proxy: http.ProxyFromEnvironment, DialContext: new(net.Dialer).DialContext}
	case *http.Transport:
		c.own = cmp.Or(given, new(http.Transport)).Clone()
	default:
		return c, nil
	}
	// HTTP/2 would put all requests on one connection, and so under one connection's limit.
	c.own.Protocols = new(http.Protocols)
	c.own.Protocols.SetHTTP1(true)
	if c.own.TLSClientConfig != nil {
		c.own.TLSClientConfig.NextProtos = nil
	}
	c.own.MaxIdleConns, c.own.MaxIdleConnsPerHost = 0, s.connections
	c.own.IdleConnTimeout = cmp.Or(c.own.IdleConnTimeout, 90*time.Second)
	// A handshake outlives the request that began it, so the stall timeout does not end it.
	c.own.TLSHandshakeTimeout = cmp.Or(c.own.TLSHandshakeTimeout, s.stall)
	c.transport = c.own
	return c, nil
}

// location is a URL, and whether it may be sent the user's headers.
type location struct {
	url     *url.URL
	trusted bool
}

// question is what a request asks for.
type question struct {
	offset, size int64
	// conditions go only with the first request, since a server that redirects may have other validators than the one
	// that has the file.
	conditions http.Header
	// expectsRedirect keeps the range from the user's own server. Hugging Face would sign it into the redirect, whose
	// target would then serve no other.
	expectsRedirect bool
}

// get returns the first reply that is no redirect.
func (c *client) get(ctx context.Context, at location, q question) (*reply, error) {
	for range 1 + mostRedirects {
		header := http.Header{"User-Agent": {"gpumem"}, "Accept-Encoding": {"identity"}}
		if at.trusted {
			maps.Copy(header, c.header)
		}
		maps.Copy(header, q.conditions)
		whole := q.expectsRedirect && at.trusted
		if !whole {
			header.Set("Range", fmt.Sprintf("bytes=%d-%d", q.offset, q.offset+q.size-1))
		}
		r, err := c.send(ctx, at, header)
		if err != nil {
			return nil, err
		}
		c.reached.Store(true)
		if whole && r.StatusCode == http.StatusOK {
			r.discard()
			return c.get(ctx, at, question{offset: q.offset, size: q.size})
		}
		if !r.isRedirect() {
			return r, nil
		}
		r.discard()
		if at, err = at.follow(r.Header.Get("Location")); err != nil {
			return nil, err
		}
		if err := r.awaitTurn(ctx); err != nil {
			return nil, err
		}
		q.conditions = nil
	}
	return nil, fmt.Errorf("the server redirected more than %d times", mostRedirects)
}

func (at location) follow(target string) (location, error) {
	next, err := at.url.Parse(target)
	switch {
	case err != nil || target == "" || next.Hostname() == "" || next.Scheme != "http" && next.Scheme != "https":
		return at, fmt.Errorf("%s redirected to something that is no http or https URL", at.host())
	case at.url.Scheme == "https" && next.Scheme == "http":
		return at, fmt.Errorf("%s redirected from https to http, where anyone on the way could change the file", at.host())
	}
	escapeSpaces(next)
	// Once lost, trust does not return: the other host would choose what the token is used for.
	return location{next, at.trusted && origin(next) == origin(at.url)}, nil
}

// escapeSpaces mends a query as browsers do. Package url leaves a space there, which would break the request's first line.
func escapeSpaces(u *url.URL) { u.RawQuery = strings.ReplaceAll(u.RawQuery, " ", "%20") }

func origin(u *url.URL) string {
	port := cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	return u.Scheme + "://" + net.JoinHostPort(strings.ToLower(u.Hostname()), port)
}
