package httpfs

import (
	"fmt"
	"io/fs"
	"net/url"
	"regexp"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

// folder turns names into URLs.
type folder struct {
	address *url.URL // as the user gave it
	prefix  string   // its escaped path, up to the last slash
	slash   string   // how that slash is spelled
	given   string   // the name that the rest of the path stands for
	shown   string
}

// lastSlash may be escaped: some stores put an object's whole key in one part of the path.
var lastSlash = regexp.MustCompile(`(?i)^(.*(/|%2F))(.*)$`)

func folderOf(address *url.URL) *folder {
	parts := lastSlash.FindStringSubmatch("/" + strings.TrimPrefix(address.EscapedPath(), "/"))
	f := &folder{address: address, prefix: parts[1], slash: parts[2], given: parts[3]}
	if name, _ := url.PathUnescape(f.given); fs.ValidPath(name) {
		f.given = name
	}
	if f.given == "" {
		f.given = "."
	}
	f.shown = display.Printable(address.Scheme + "://" + address.Host + f.prefix)
	return f
}

// misleading matches names that some servers take for a way out of the folder, even when they are escaped: those that
// decode twice, treat a backslash as a slash, or drop what follows two dots. It also matches a name that is a URL.
var misleading = regexp.MustCompile(`(?i)%(2e|2f|5c|25)|[\\\x00-\x1f]|(^|/)\.\.|:/`)

func (f *folder) resolve(name string) (*url.URL, error) {
	if name == f.given {
		return f.address, nil // A signature may cover the very spelling.
	}
	if !fs.ValidPath(name) || misleading.MatchString(name) {
		return nil, fmt.Errorf("%w: the name could lead outside the folder", fs.ErrInvalid)
	}
	parts := strings.Split(name, "/")
	for i, part := range parts {
		parts[i] = url.PathEscape(part)
	}
	address := *f.address
	address.RawPath = f.prefix + strings.Join(parts, f.slash)
	address.Path, _ = url.PathUnescape(address.RawPath) // Both halves were escaped by package url.
	return &address, nil
}
