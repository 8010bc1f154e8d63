package safetensors

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/go-json-experiment/json"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/elemtext"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// saveBufferSize is the size of the host buffer through which tensors are downloaded and written.
const saveBufferSize = 16 * bytesize.MiB

// SaveOption is a setting of [Save] and [Write].
type SaveOption func(*saving)

// WithMetadata stores free-form text in the header. Hugging Face's libraries look for "format": "pt".
func WithMetadata(metadata map[string]string) SaveOption {
	return func(s *saving) { s.metadata = metadata }
}

// Save writes tensors of any kind of memory to a file, as they are after the work queued on s. The file appears whole
// or not at all: a failed or cancelled save, or a crash, leaves the old one as it was.
//
// A file that is replaced keeps its permissions. A symbolic link is followed, unless it leads to a blob of Hugging
// Face's cache, which other revisions share; then the link itself is replaced.
func Save(ctx context.Context, s *gpumem.Stream, path string, tensors map[string]gpumem.Tensor, opts ...SaveOption) error {
	job, err := newSaving(ctx, s, tensors, opts)
	if err == nil {
		err = replaceFile(ctx, path, func(w io.Writer) error { return job.write(ctx, w) })
	}
	if err != nil {
		return fmt.Errorf("gpumem: save %s: %w", printable(path), err)
	}
	return nil
}

// Write gives w the bytes that [Save] would put in a file. The same tensors and metadata always give the same bytes.
func Write(ctx context.Context, s *gpumem.Stream, w io.Writer, tensors map[string]gpumem.Tensor, opts ...SaveOption) error {
	job, err := newSaving(ctx, s, tensors, opts)
	if w == nil {
		err = errors.New("the writer is nil")
	}
	if err == nil {
		err = job.write(ctx, w)
	}
	if err != nil {
		return fmt.Errorf("gpumem: write safetensors: %w", err)
	}
	return nil
}

// saving is a save that has passed its checks.
type saving struct {
	stream   *core.Stream
	tensors  map[string]gpumem.Tensor
	metadata map[string]string
	names    []string // in the file's order
	size     int      // of the data
	header   []byte   // with its length and padding
}

func newSaving(ctx context.Context, s *gpumem.Stream, tensors map[string]gpumem.Tensor, opts []SaveOption) (*saving, error) {
	job := new(callargs.Apply(saving{stream: (*core.Stream)(s), tensors: tensors}, opts))
	if err := cmp.Or(callargs.CheckContext(ctx), job.stream.Check()); err != nil {
		return nil, err
	}
	// With the widest types first, each tensor is aligned for readers that map the file.
	job.names = slices.SortedFunc(maps.Keys(tensors), func(a, b string) int {
		return cmp.Or(cmp.Compare(tensors[b].DType().Bits(), tensors[a].DType().Bits()), cmp.Compare(a, b))
	})
	for _, name := range job.names {
		if err := checkSavable(job.stream, name, tensors[name]); err != nil {
			return nil, inTensor(name, err)
		}
	}
	for key, value := range job.metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return nil, fmt.Errorf("metadata %s is not valid UTF-8", quote(key))
		}
	}
	return job, job.encodeHeader()
}

func checkSavable(s *core.Stream, name string, t gpumem.Tensor) error {
	if err := checkUsable(s, t, core.Read); err != nil {
		return err
	}
	switch {
	case name == metadataKey:
		return errors.New("the format reserves that name; choose another")
	case !utf8.ValidString(name):
		return errors.New("its name is not valid UTF-8")
	case elemtext.SafetensorsName(t.DType()) == "":
		return fmt.Errorf("the format has no type for %v; save its bytes as uint8, with gpumem.AsTensor", t.DType())
	case t.Len()*t.DType().Bits()%8 != 0:
		return fmt.Errorf("%d elements of %v end inside a byte, which the format forbids", t.Len(), t.DType())
	}
	return nil
}

func (job *saving) encodeHeader() error {
	type stored struct {
		DType   string `json:"dtype"`
		Shape   []int  `json:"shape"`
		Offsets [2]int `json:"data_offsets"`
	}
	members := map[string]any{}
	if len(job.metadata) > 0 {
		members[metadataKey] = job.metadata
	}
	for _, name := range job.names {
		t, begin := job.tensors[name], job.size
		job.size += t.Buffer().Len()
		members[name] = stored{elemtext.SafetensorsName(t.DType()), t.Shape(), [2]int{begin, job.size}}
	}
	text, err := json.Marshal(members, json.Deterministic(true))
	if err != nil {
		return err
	}
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	if len(text) > maxHeader {
		return fmt.Errorf("the header would take %d bytes, above the format's limit of 100 MB; store less metadata or use several files", len(text))
	}
	job.header = append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
	return nil
}

func (job *saving) write(ctx context.Context, w io.Writer) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if _, err := w.Write(job.header); err != nil {
		return withoutPath(err)
	}
	piece := make([]byte, min(saveBufferSize, job.size))
	for _, name := range job.names {
		if err := job.writeData(ctx, w, coreBuffer(job.tensors[name]), piece); err != nil {
			return inTensor(name, err)
		}
	}
	return nil
}

func (job *saving) writeData(ctx context.Context, w io.Writer, data core.Buffer, piece []byte) error {
	for offset := 0; offset < data.Len(); offset += len(piece) {
		piece = piece[:min(len(piece), data.Len()-offset)]
		view, err := data.Slice(offset, len(piece))
		if err != nil {
			return err
		}
		if err := cmp.Or(ctx.Err(), ops.Download(ctx, view, job.stream, piece)); err != nil {
			return err
		}
		if _, err := w.Write(piece); err != nil {
			return withoutPath(err)
		}
	}
	return nil
}
