// Package modelsource opens a model from a path or a URL, for the command and the C library.
package modelsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/safetensors"
)

// Model is an open model, with the connections that it reads through.
type Model struct {
	*safetensors.Model
	// Name is the path, or the URL without its secrets.
	Name   string
	server *httpfs.FS
}

// Any scheme counts, so that s3://bucket is refused for what it is rather than looked for on the disk.
var scheme = regexp.MustCompile(`^[a-zA-Z][a-zA-Z0-9+.-]+://`)

// damagedURL matches what Python's pathlib, a configuration file or a careless paste makes of a URL. A folder or a
// model's name may have been put before it.
var damagedURL = regexp.MustCompile(`(?i)https?:[/\\]`)

// Open opens location. The options apply if it is a URL.
func Open(ctx context.Context, location, variant string, opts ...httpfs.Option) (*Model, error) {
	if !scheme.MatchString(location) {
		model, err := safetensors.OpenWith(location, safetensors.WithVariant(variant))
		if err != nil {
			return nil, explainAsURL(location, err)
		}
		return &Model{Model: model, Name: location}, nil
	}
	server, name, err := httpfs.New(ctx, location, opts...)
	if err != nil {
		return nil, err
	}
	model, err := safetensors.OpenFS(server, name, safetensors.WithVariant(variant))
	if err != nil {
		server.Close()
		if name != "." && !strings.HasSuffix(name, ".json") && !strings.HasSuffix(name, ".safetensors") && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, safetensors.ErrMalformed)) {
			err = fmt.Errorf("%w. If it is a folder, end its URL with a slash", err)
		}
		return nil, err
	}
	if name == "." {
		name = ""
	}
	return &Model{model, server.String() + name, server}, nil
}

// explainAsURL adds to the error of a path that does not exist, and may have been meant as a URL.
func explainAsURL(path string, err error) error {
	switch _, absent := os.Lstat(path); {
	case absent == nil:
	case damagedURL.MatchString(path):
		return fmt.Errorf("gpumem: open a URL: %w: it has lost a slash, or has a name, a folder, a space or a quote before it; give it alone as plain text, not as a path", fs.ErrInvalid)
	case display.WithoutSecrets(path) != path:
		return fmt.Errorf("%w. If it is a URL, start it with http:// or https://", err)
	}
	return err
}

// Folder has the files that lie beside the model's, such as its config.json.
func (m *Model) Folder() fs.FS {
	if m.server != nil {
		return m.server
	}
	if info, err := os.Stat(m.Name); err == nil && info.IsDir() {
		return os.DirFS(m.Name)
	}
	folder, _ := filepath.Split(m.Name)
	return os.DirFS(cmp.Or(folder, "."))
}

// Close closes the model and its connections. Closing again does nothing.
func (m *Model) Close() error { return errors.Join(m.Model.Close(), m.server.Close()) }
