// Package safetensors loads and saves model weights in the safetensors format.
//
// [Open] reads and checks the headers of a file or a sharded folder, and needs no device. [OpenFS] does so in any file
// system, such as package httpfs gives for a URL. [Model.Load] and [Model.LoadInto] then bring in all of its tensors,
// some of them, or one rank's part of each. [Save] writes tensors from any kind of memory. Neither direction holds a
// tensor in host memory on the way.
package safetensors

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/dtype"
)

// Model is the checked list of tensors in one file, or in the shards of an index. Any goroutine may use it.
type Model struct {
	name    string // printable
	shards  []*shard
	entries []entry // by name
	notes   []string
	store   store
	files   fileCache
}

// Info describes a stored tensor.
type Info struct {
	Name  string
	DType dtype.Type
	// Shape is empty for a scalar. An extent beyond the range of int, which only an empty tensor can have, reads as
	// math.MaxInt.
	Shape []int
	// Size is the length of the data in bytes.
	Size int
	// File is the path of the file that holds the data, its name after [OpenFS], or "" after [NewModel].
	File string
	// Offset is where the data starts, counted from the start of that file.
	Offset int64

	_ struct{}
}

// NewModel reads the header of one file of size bytes from r. Loads call r from several goroutines at once. Close does
// not close r. A bad file fails as in [Open], and r's own errors are wrapped.
func NewModel(r io.ReaderAt, size int64) (*Model, error) {
	if r == nil || size < 0 {
		return nil, errors.New("gpumem: read safetensors: the reader is nil or the size is negative")
	}
	h, err := readHeader(r, size, 0)
	if err != nil {
		return nil, fmt.Errorf("gpumem: read safetensors: %w", err)
	}
	return &Model{name: "safetensors", shards: []*shard{{data: r, metadata: h.metadata}}, entries: h.entries}, nil
}

// Close closes the model's files. Loaded tensors stay valid, and so does the listing. Closing again does nothing.
func (m *Model) Close() error {
	if m != nil {
		m.files.close()
	}
	return nil
}

// Len is the number of tensors.
func (m *Model) Len() int { return len(m.listing()) }

// listing returns the entries. It accepts the nil model that a failed Open returns.
func (m *Model) listing() []entry {
	if m == nil {
		return nil
	}
	return m.entries
}

// Size is the bytes of all tensors together. An allocator needs a little more: each tensor is rounded up to 256 bytes,
// and a GPU pool reserves whole pages.
func (m *Model) Size() (size int) {
	for i := range m.listing() {
		size += m.entries[i].size()
	}
	return size
}

// All lists the tensors in order of name.
func (m *Model) All() iter.Seq[Info] {
	return func(yield func(Info) bool) {
		for i := range m.listing() {
			if !yield(m.info(&m.entries[i])) {
				return
			}
		}
	}
}

// Lookup describes one tensor.
func (m *Model) Lookup(name string) (Info, bool) {
	if e := findEntry(m.listing(), name); e != nil {
		return m.info(e), true
	}
	return Info{}, false
}

// Metadata is a copy of the header's free-form text. Where shards give a key different values, the first shard's wins.
func (m *Model) Metadata() map[string]string {
	metadata := map[string]string{}
	if m == nil {
		return metadata
	}
	for _, s := range slices.Backward(m.shards) {
		decodeMetadata(s.metadata, metadata)
	}
	return metadata
}

func (m *Model) info(e *entry) Info {
	return Info{
		Name: e.name(), DType: e.dtype, Shape: e.shape(), Size: e.size(), File: m.store.name(m.shards[e.origin].path), Offset: int64(e.begin),
	}
}

func findEntry(byName []entry, name string) *entry {
	i, found := slices.BinarySearchFunc(byName, name, func(e entry, name string) int { return strings.Compare(e.name(), name) })
	if !found {
		return nil
	}
	return &byName[i]
}
