package safetensors_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/elemtext"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/safetensors"
)

// wantError also wants the message to be one line that a terminal only shows.
func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
	if strings.ContainsAny(err.Error(), "\x1b\n\r\u009b\u202e") {
		t.Fatalf("the error %q has control characters", err)
	}
}

func newStream(t *testing.T) (*gpumem.Stream, *gpumem.Allocator) {
	dev := testdev.Open(t)
	return testdev.NewStream(t, dev), dev.Allocator(gpumem.GPU)
}

func noise(size int) []byte { return testkit.Noise(size, size) }

func fileOf(header string, data []byte) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), data...)
}

type stored struct {
	name, dtype string
	shape       []int
	data        []byte
}

func rawBytes(name string, data []byte) stored { return stored{name, "U8", []int{len(data)}, data} }

func encode(tensors ...stored) []byte {
	members, data := map[string]any{}, []byte(nil)
	for _, s := range tensors {
		members[s.name] = map[string]any{"dtype": s.dtype, "shape": s.shape, "data_offsets": []int{len(data), len(data) + len(s.data)}}
		data = append(data, s.data...)
	}
	return fileOf(string(must.Get(json.Marshal(members))), data)
}

func read(file []byte) (*safetensors.Model, error) {
	return safetensors.NewModel(bytes.NewReader(file), int64(len(file)))
}

func open(t *testing.T, path string) *safetensors.Model {
	t.Helper()
	m, err := safetensors.Open(path)
	must.Pass(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func folderOf(t *testing.T, files map[string][]byte) string {
	folder := t.TempDir()
	for name, data := range files {
		path := filepath.Join(folder, name)
		must.Pass(t, os.MkdirAll(filepath.Dir(path), 0o777))
		must.Pass(t, os.WriteFile(path, data, 0o666))
	}
	return folder
}

func symlink(t *testing.T, target, path string) {
	if err := os.Symlink(target, path); err != nil {
		t.Skip("needs symbolic links:", err)
	}
}

func download(t *testing.T, s *gpumem.Stream, tensor gpumem.Tensor) []byte {
	t.Helper()
	data := make([]byte, tensor.Buffer().Len())
	must.Pass(t, gpumem.Download(t.Context(), s, data, tensor))
	return data
}

// digest is a tensor as testdata/expected.json and testdata/reference.py describe it.
type digest struct {
	DType  string
	Shape  []uint64
	SHA256 string
}

func digestsOf(t *testing.T, s *gpumem.Stream, a *gpumem.Allocator, m *safetensors.Model) map[string]digest {
	t.Helper()
	tensors, err := m.Load(t.Context(), s, a)
	must.Pass(t, err)
	defer tensors.Free()
	digests := map[string]digest{}
	for name, tensor := range tensors {
		d := digest{elemtext.SafetensorsName(tensor.DType()), []uint64{}, fmt.Sprintf("%x", sha256.Sum256(download(t, s, tensor)))}
		for _, extent := range tensor.Shape() {
			d.Shape = append(d.Shape, uint64(extent))
		}
		digests[name] = d
	}
	return digests
}
