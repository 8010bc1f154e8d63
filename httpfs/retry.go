package httpfs

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// longestWait bounds what a server can ask for with Retry-After.
const longestWait = 5 * time.Minute

// transient is a failure that another try may not meet.
type transient struct {
	error
	wait time.Duration // what the server asked for, if anything
	busy bool          // it answered 429 or 503
}

func (e transient) Unwrap() []error {
	if e.wait > 0 {
		return []error{e.error, &backoff.RetryAfterError{Duration: e.wait}}
	}
	return []error{e.error}
}

func (c *client) retry(ctx context.Context, try func() error) error {
	delays := backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.Multiplier, delays.MaxInterval = c.firstDelay, 2, 16*c.firstDelay
	tries, left, arrivals := 0, c.retries, c.arrivals.Load()
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		tries++
		err := try()
		failure, mayPass := errors.AsType[transient](err)
		// A server that takes few requests at once refuses the rest for as long as it is serving those.
		before := arrivals
		if arrivals = c.arrivals.Load(); !failure.busy || arrivals == before {
			left--
		}
		if !mayPass || left < 0 {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(delays), backoff.WithMaxElapsedTime(0))
	switch {
	case err != nil && ctx.Err() != nil:
		return ctx.Err()
	case err != nil && tries > 1:
		return fmt.Errorf("after %d tries: %w", tries, err)
	}
	return err
}

// isLasting reports whether a failure to connect is the user's to mend: a bad certificate, or a wrong address.
func (c *client) isLasting(err error) bool {
	_, badCertificate := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return lookup.IsNotFound && !c.reached.Load()
	}
	op, ok := errors.AsType[*net.OpError](err)
	return badCertificate || notTLS || ok && op.Op == "dial" && !op.Timeout() && !c.reached.Load()
}

// tryLater is the error for a server that is busy or failing.
func (r *reply) tryLater(text string) error {
	wait := r.askedWait()
	if wait > longestWait {
		return waitTooLong(text, wait)
	}
	return transient{errors.New(text), wait, r.StatusCode == http.StatusTooManyRequests || r.StatusCode == http.StatusServiceUnavailable}
}

// awaitTurn waits for as long as a redirect asks before it is followed.
func (r *reply) awaitTurn(ctx context.Context) error {
	if r.Header.Get("Retry-After") == "" { // A RateLimit is about this server, and not the next.
		return nil
	}
	wait := r.askedWait()
	if wait > longestWait {
		return waitTooLong(r.from.host()+" redirected", wait)
	}
	select {
	case <-time.After(wait):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func waitTooLong(text string, wait time.Duration) error {
	return fmt.Errorf("%s, and asks for a wait of %v; try again then", text, wait.Round(time.Second))
}

// quotaReset finds the seconds until a spent quota returns in a RateLimit header, which Hugging Face sends.
var quotaReset = regexp.MustCompile(`;\s*r=0;\s*t=(\d+)`)

func (r *reply) askedWait() time.Duration {
	value := r.Header.Get("Retry-After")
	if reset := quotaReset.FindStringSubmatch(r.Header.Get("RateLimit")); value == "" && reset != nil {
		value = reset[1]
	}
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second
	}
	date, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(r.Header.Get("Date")) // The server's clock may differ from ours.
	if err != nil {
		now = time.Now()
	}
	return date.Sub(now)
}
