package httpfs

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
)

// Option is a setting of [New].
type Option func(*settings)

type settings struct {
	header      http.Header
	transport   http.RoundTripper
	connections int
	retries     int
	firstDelay  time.Duration
	stall       time.Duration
}

func defaults() settings {
	// Object stores give a connection about 100 MB/s.
	return settings{header: http.Header{}, connections: 64, retries: 5, firstDelay: 500 * time.Millisecond, stall: 30 * time.Second}
}

// WithToken sends a bearer token, without any space around it. "" sends none.
func WithToken(token string) Option {
	return func(s *settings) {
		if token := strings.TrimSpace(token); token != "" {
			s.header.Set("Authorization", "Bearer "+token)
		}
	}
}

// WithHeader sends a header, in place of an earlier one of that name.
func WithHeader(name, value string) Option {
	return func(s *settings) { s.header.Set(name, strings.TrimSpace(value)) }
}

// WithConnections sets how many requests a load has under way. The default is 64.
func WithConnections(count int) Option { return func(s *settings) { s.connections = count } }

// WithRetries sets how often a request that brings no bytes is tried again, and about how long the first wait is. Each
// wait is twice the last, up to 16 times the first, unless the server sets it with Retry-After. The default is 5 times,
// from half a second. Status 429 and 503 do not count while other requests are bringing bytes.
func WithRetries(count int, firstDelay time.Duration) Option {
	return func(s *settings) { s.retries, s.firstDelay = count, firstDelay }
}

// WithStallTimeout sets how long a server may send nothing before its request counts as failed. The default is 30 s.
func WithStallTimeout(timeout time.Duration) Option { return func(s *settings) { s.stall = timeout } }

// WithTransport sends the requests through transport, for certificates of your own or to sign requests. It sees those
// to other hosts too. An [*http.Transport] is copied, and the copy set to HTTP/1.1 and many connections.
func WithTransport(transport http.RoundTripper) Option {
	return func(s *settings) { s.transport = transport }
}

var (
	headerName = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")
	// These decide which bytes a reply holds.
	ownHeaders = []string{"Range", "Accept-Encoding", "Host", "If-Range", "If-Match", "If-None-Match", "If-Modified-Since", "If-Unmodified-Since"}
)

func (s *settings) check() error {
	switch {
	case s.connections < 1 || s.connections > 1024:
		return fmt.Errorf("%d connections are asked for; choose from 1 to 1024", s.connections)
	case s.retries < 0 || s.firstDelay < 0:
		return errors.New("the count or the delay of retries is negative")
	case s.stall <= 0:
		return fmt.Errorf("the stall timeout is %v; it must be above 0", s.stall)
	}
	for name, values := range s.header {
		switch {
		case !headerName.MatchString(name): // It may be a whole line, with its secret.
			return errors.New("a header's name is empty, or has a space, a colon or another character that HTTP forbids")
		case slices.Contains(ownHeaders, name):
			return fmt.Errorf("the header %s cannot be set; leave it out", name)
		case strings.ContainsFunc(values[0], func(r rune) bool { return unicode.IsControl(r) && r != '\t' }):
			return fmt.Errorf("the header %s has a line break or another control character in its value", name)
		}
	}
	return nil
}
