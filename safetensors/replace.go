package safetensors

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/gpumem/gpumem/internal/format/wholefile"
)

// cacheBlob matches a link's target in Hugging Face's cache, where a file's name is the hash of its contents.
var cacheBlob = regexp.MustCompile(`(^|/)blobs/([0-9a-f]{40}|[0-9a-f]{64})$`)

// replaceFile leaves path as it was unless all that fill writes reaches the disk.
func replaceFile(ctx context.Context, path string, fill func(io.Writer) error) error {
	err := wholefile.Writer{Program: "safetensors", KeepTarget: cacheBlob.MatchString}.Write(ctx, path, fill)
	if errors.Is(err, wholefile.ErrNotFile) {
		return fmt.Errorf("%w, or use Write", err)
	}
	return err
}
