package httpfs

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// version is what tells one content of a file from another.
type version struct {
	size     int64 // -1 if the reply does not say
	etag     string
	modified time.Time
}

func (v version) matches(other version) bool {
	switch {
	case other.size >= 0 && other.size != v.size:
		return false
	case v.etag != "" && other.etag != "": // Mirrors of one file may differ in their times, and a cache may weaken a tag.
		return strings.TrimPrefix(v.etag, "W/") == strings.TrimPrefix(other.etag, "W/")
	}
	return v.modified.IsZero() || other.modified.IsZero() || v.modified.Equal(other.modified)
}

// comparesWith reports whether matches has anything to go by.
func (v version) comparesWith(other version) bool {
	return other.size >= 0 || v.etag != "" && other.etag != "" || !v.modified.IsZero() && !other.modified.IsZero()
}

// conditions have the server refuse another version, which also covers replies that do not name theirs.
func (v version) conditions() http.Header {
	switch {
	case strings.HasPrefix(v.etag, `"`): // A weak or unquoted tag never satisfies If-Match.
		return http.Header{"If-Match": {v.etag}}
	case v.etag == "" && !v.modified.IsZero():
		return http.Header{"If-Unmodified-Since": {v.modified.UTC().Format(http.TimeFormat)}}
	}
	return nil
}

// content is what a successful reply holds: the bytes from start to end of a version.
type content struct {
	version
	start, end int64
}

var contentRange = regexp.MustCompile(`(?i)^bytes[ =](\d{1,18})-(\d{1,18})/(\d{1,18}|\*)$`)

// plainEncodings leave the bytes as they are. Some stores repeat the aws-chunked of an upload, which they have decoded.
var plainEncodings = []string{"", "identity", "aws-chunked"}

func (r *reply) content() (c content, err error) {
	if r.StatusCode != http.StatusOK && r.StatusCode != http.StatusPartialContent {
		return c, r.refusal()
	}
	for _, encoding := range r.Header.Values("Content-Encoding") {
		if !slices.Contains(plainEncodings, strings.ToLower(encoding)) {
			return c, fmt.Errorf("%s sent the file encoded as %q, though asked not to; store and serve it uncompressed", r.from.host(), r.client.redact(encoding))
		}
	}
	c.etag = r.Header.Get("Etag")
	c.modified, _ = http.ParseTime(r.Header.Get("Last-Modified")) // It is optional.
	stated := r.Header.Get("Content-Range")
	if r.StatusCode == http.StatusOK && stated == "" {
		c.size, c.end = r.ContentLength, r.ContentLength
		return c, nil
	}
	if stated == "" {
		return c, fmt.Errorf("%s sent part of the file without a Content-Range, perhaps as a multipart reply, though one range was asked for", r.from.host())
	}
	if parts := contentRange.FindStringSubmatch(stated); parts != nil {
		c.start, c.end, c.size = number(parts[1]), number(parts[2])+1, number(parts[3])
	}
	if c.end <= c.start || c.size >= 0 && c.end > c.size || r.ContentLength >= 0 && r.ContentLength != c.end-c.start {
		return c, fmt.Errorf("%s sent the Content-Range %q, which is malformed or does not fit its reply", r.from.host(), r.client.redact(stated))
	}
	return c, nil
}

// number is -1 for "*".
func number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return -1
	}
	return n
}
