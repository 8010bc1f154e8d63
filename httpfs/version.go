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
	tag, weak := strings.CutPrefix(v.etag, "W/") // A cache may weaken a tag.
	otherTag, otherWeak := strings.CutPrefix(other.etag, "W/")
	switch tagged := v.etag != "" && other.etag != ""; {
	case other.size >= 0 && other.size != v.size, tagged && tag != otherTag:
		return false
	case tagged && (!weak || !otherWeak): // Mirrors of one file may differ in their times. A weak tag may outlast a change.
		return true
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
	case (v.etag == "" || strings.HasPrefix(v.etag, "W/")) && !v.modified.IsZero():
		return http.Header{"If-Unmodified-Since": {v.modified.UTC().Format(http.TimeFormat)}}
	}
	return nil
}

// content is what a successful reply holds: the bytes from start to end of a version.
type content struct {
	version
	start, end int64
	whole      bool // the server has ignored the range
}

var contentRange = regexp.MustCompile(`(?i)^bytes[ =](\d{1,18})-(\d{1,18})/(\d{1,18}|\*)$`)

// plainEncodings leave the bytes as they are. Some stores repeat the aws-chunked of an upload, which they have decoded.
var plainEncodings = []string{"", "identity", "aws-chunked"}

func (r *reply) content() (c content, err error) {
	if r.StatusCode != http.StatusOK && r.StatusCode != http.StatusPartialContent {
		return c, r.refusal()
	}
	for encoding := range strings.SplitSeq(strings.Join(r.Header.Values("Content-Encoding"), ","), ",") {
		if encoding = strings.TrimSpace(encoding); !slices.Contains(plainEncodings, strings.ToLower(encoding)) {
			return c, fmt.Errorf("%s sent the file encoded as %q, though asked not to; store and serve it uncompressed", r.from.host(), r.client.redact(encoding))
		}
	}
	c.etag = r.Header.Get("Etag")
	c.modified, _ = http.ParseTime(r.Header.Get("Last-Modified")) // It is optional.
	stated := r.Header.Get("Content-Range")
	if parts := contentRange.FindStringSubmatch(stated); parts != nil {
		c.start, c.end, c.size = number(parts[1]), number(parts[2])+1, number(parts[3])
	}
	valid := c.start < c.end && (c.size < 0 || c.end <= c.size)
	switch {
	case valid && r.ContentLength == c.end-c.start: // Some servers send a part with the status 200.
	case r.StatusCode == http.StatusOK: // Otherwise a Content-Range means nothing with that status.
		c.start, c.end, c.size, c.whole = 0, r.ContentLength, r.ContentLength, true
	case stated == "":
		return c, fmt.Errorf("%s sent part of the file without a Content-Range, perhaps as a multipart reply, though one range was asked for", r.from.host())
	case !valid || r.ContentLength >= 0:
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
