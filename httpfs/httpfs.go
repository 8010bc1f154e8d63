// Package httpfs reads files from an HTTP or HTTPS server as an [fs.FS], in parallel range requests. It is made for
// safetensors.OpenFS.
//
// A request that fails for a reason that may pass is tried again, and a reply that is cut short is resumed. Every
// reply is checked against the size and the ETag or Last-Modified that its file had when it was opened. A load
// checks once more at its end, since a file can be overwritten while a reply is under way.
//
// Tokens, headers, and a URL's password and query are secrets: a redirect to another scheme, host or port gets none of
// them, and no error or String method shows them.
package httpfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// ErrChanged means that a file on the server is no longer the one that was opened.
var ErrChanged = errors.New("the file has changed on the server since it was opened; open it again")

// FS is a folder on a server. It cannot be listed. Any goroutine may use it.
//
// The error for status 404 or 410 wraps [fs.ErrNotExist], and that for 401 or 403 wraps [fs.ErrPermission].
type FS struct {
	ctx    context.Context //nolint:containedctx // The methods of fs.FS take none.
	folder *folder
	client *client
}

// New returns the folder that rawURL is in, and the name in it that rawURL has. A URL that ends in a slash is that of a
// folder, whose name is ".". A slash that is escaped as %2F counts too. The URL's query is sent for every file. New
// sends no request.
//
// Ending ctx ends all calls on the file system and its files, and so the opening of a model. A load of that model obeys its
// own context instead.
func New(ctx context.Context, rawURL string, opts ...Option) (fsys *FS, name string, err error) {
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, "", fmt.Errorf("gpumem: open a URL: %w", err)
	}
	address, err := parseURL(rawURL)
	if err != nil {
		return nil, "", fmt.Errorf("gpumem: open a URL: %w", err)
	}
	client, err := newClient(callargs.Apply(defaults(), opts), address.User)
	address.User = nil
	folder := folderOf(address)
	if err != nil {
		return nil, "", fmt.Errorf("gpumem: open %s: %w", folder.shown, err)
	}
	return &FS{ctx, folder, client}, folder.given, nil
}

func parseURL(rawURL string) (*url.URL, error) {
	address, err := url.Parse(rawURL)
	switch {
	case err != nil: // Its text quotes parts of the URL.
		return nil, fmt.Errorf("%w: it is malformed; check its port, and percent-encode any special characters in it", fs.ErrInvalid)
	case address.Scheme != "http" && address.Scheme != "https":
		return nil, fmt.Errorf("%w: its scheme is %q; give an http or https address", fs.ErrInvalid, display.Short(address.Scheme, 20))
	case strings.HasSuffix(address.Host, ":") && strings.HasPrefix(address.Path, "//"): // Any password would pass for its path.
		return nil, fmt.Errorf("%w: it has two schemes; remove one", fs.ErrInvalid)
	case address.Hostname() == "":
		return nil, fmt.Errorf("%w: it has no host", fs.ErrInvalid)
	}
	escapeSpaces(address)
	return address, nil
}

// Open asks the server about a file. The result is also an [io.ReaderAt] and an [io.Seeker].
func (f *FS) Open(name string) (fs.File, error) {
	if err := f.check(); err != nil {
		return nil, &fs.PathError{Op: "open", Path: display.Printable(name), Err: err}
	}
	if name == "." {
		return top{}, nil
	}
	file, err := f.open(name)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: display.Printable(name), Err: err}
	}
	return file, nil
}

func (f *FS) check() error {
	if f == nil || f.client == nil {
		return fmt.Errorf("%w: the file system is nil or zero; get one from New", fs.ErrInvalid)
	}
	return nil
}

func (f *FS) open(name string) (*file, error) {
	address, err := f.folder.resolve(name)
	if err != nil {
		return nil, err
	}
	o := &object{client: f.client, address: address}
	return &file{ctx: f.ctx, name: name, object: o}, o.probe(f.ctx)
}

// Close closes the idle connections. Call it after the last read.
func (f *FS) Close() error {
	if f.check() == nil && f.client.own != nil {
		f.client.own.CloseIdleConnections()
	}
	return nil
}

// String is the folder's URL, without its secrets.
func (f *FS) String() string {
	if f.check() != nil {
		return ""
	}
	return f.folder.shown
}
