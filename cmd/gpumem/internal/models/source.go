package models

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/safetensors"
)

// Source is a model whose headers have been read.
type Source struct {
	// Path opens it again, and Label is what logs and clients see of that.
	Path, Label string
	Model       *safetensors.Model
	Config      []byte
	Load        func(context.Context, *gpumem.Stream, *gpumem.Allocator) (safetensors.Tensors, error)
	io.Closer
}

// listing is what is kept of a Source once it has been closed.
type listing struct {
	path, label    string
	metadata       map[string]string
	tensors, bytes int
}

func (s *Source) listing() listing {
	return listing{s.Path, s.Label, s.Model.Metadata(), s.Model.Len(), s.Model.Size()}
}

// ReadConfig gives the bytes of a folder's config.json, or nil if it has none.
func ReadConfig(folder fs.FS) ([]byte, error) {
	const name = "config.json"
	switch info, err := fs.Stat(folder, name); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular(): // Opening a pipe could block for ever.
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	file, err := folder.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	config, err := io.ReadAll(io.LimitReader(file, control.MaxConfig+1))
	if err != nil {
		return nil, err
	}
	if len(config) > control.MaxConfig {
		return nil, fmt.Errorf("%s is larger than %s", name, bytesize.Format(control.MaxConfig))
	}
	return config, nil
}
