package httpfs

import (
	"fmt"
	"io/fs"
	"net/http"
	"regexp"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

// redactedError has the cause for errors.Is, and a text that is safe to show.
type redactedError struct {
	text  string
	cause error
}

func (e redactedError) Error() string { return e.text }

func (e redactedError) Unwrap() error { return e.cause }

var urlSecrets = regexp.MustCompile(`\?\S+|[^\s/]+@`)

// redact makes text from a server or a transport fit to show. Either may quote a URL or a header.
func (c *client) redact(text string) string {
	const shortestSecret = 4
	for _, values := range c.header {
		if secret := values[0][strings.LastIndex(values[0], " ")+1:]; len(secret) >= shortestSecret {
			text = strings.ReplaceAll(text, secret, "…")
		}
	}
	return display.Short(urlSecrets.ReplaceAllString(text, "…"), 300)
}

func (at location) host() string { return display.Short(at.url.Host, 100) }

// refusal is the error for a status other than success. It leaves out the body, which can quote a signed request.
func (r *reply) refusal() error {
	text := strings.TrimSpace(fmt.Sprintf("%s answered %d %s", r.from.host(), r.StatusCode, http.StatusText(r.StatusCode)))
	switch status := r.StatusCode; {
	case status == http.StatusNotFound, status == http.StatusGone:
		return redactedError{text, fs.ErrNotExist}
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return redactedError{text + "; " + r.adviseOnAccess(), fs.ErrPermission}
	case status == http.StatusBadRequest && r.from.trusted && r.from.url.RawQuery != "" && r.client.header.Get("Authorization") != "":
		text += "; a signed URL may need to go without a token" // S3 refuses the two together.
	case status == http.StatusRequestTimeout, status == http.StatusTooManyRequests, status >= 500 && status != http.StatusNotImplemented:
		return r.tryLater(text)
	}
	return redactedError{text: text}
}

func (r *reply) adviseOnAccess() string {
	switch {
	case !r.from.trusted:
		return "a redirect led there, and tokens are not passed on to another scheme, host or port"
	case len(r.client.header) == 0 && r.from.url.RawQuery == "":
		return "it may need a token"
	}
	return "check that the token or signature is valid, and allows this file"
}
