package safetensors_test

import (
	"bytes"
	"context"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

func TestSaveFromEveryKind(t *testing.T) {
	s, a := newStream(t)
	metadata := map[string]string{"format": "pt", "\x00é\"": "<\n>"}
	path := filepath.Join(t.TempDir(), "model.safetensors")
	for _, name := range []string{"every-dtype.safetensors", "scalar-and-empty.safetensors", "unaligned.safetensors"} {
		for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed} {
			tensors := must.Get(open(t, "testdata/"+name).Load(t.Context(), s, a.Device().Allocator(kind)))
			var written bytes.Buffer
			must.Pass(t, safetensors.Save(t.Context(), s, path, tensors, safetensors.WithMetadata(metadata)))
			must.Pass(t, safetensors.Write(t.Context(), s, &written, tensors, safetensors.WithMetadata(metadata)))
			must.Pass(t, tensors.Free())
			m := must.Get(read(must.Get(os.ReadFile(path))))
			if !reflect.DeepEqual(digestsOf(t, s, a, m), expected()[name]) || !maps.Equal(m.Metadata(), metadata) || !bytes.Equal(written.Bytes(), must.Get(os.ReadFile(path))) {
				t.Errorf("%s saved from %v memory reads differently", name, kind)
			}
			for info := range m.All() {
				if info.Offset%int64(max(info.DType.Bits()/8, 1)) != 0 {
					t.Errorf("%+v is not aligned", info)
				}
			}
		}
	}
}

func TestSaveGoesInPiecesAfterQueuedWork(t *testing.T) {
	s, a := newStream(t)
	data := noise(48<<20 + 3)
	w := must.Get(a.NewTensor(s, dtype.Uint8, len(data)))
	defer w.Free()
	must.Pass(t, gpumem.Upload(t.Context(), s, w, data))
	tail := must.Get(w.Slice(len(data)-2, 2))
	must.Pass(t, gpumem.Fill(s, tail, byte(7)))
	copy(data[len(data)-2:], "\a\a")
	path := filepath.Join(t.TempDir(), "w")
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must.Pass(t, safetensors.Save(t.Context(), s, path, safetensors.Tensors{"w": w, "x": tail}))
	runtime.ReadMemStats(&after)
	if took := after.TotalAlloc - before.TotalAlloc; took > 20<<20 || !bytes.HasSuffix(must.Get(os.ReadFile(path)), append(data, 7, 7)) {
		t.Errorf("the save took %d bytes, or wrote the wrong ones", took)
	}
}

func TestRefusedSavesLeaveTheOldFile(t *testing.T) {
	s, a := newStream(t)
	b := must.Get(a.Alloc(s, 8))
	defer b.Free()
	good, freed := must.Get(gpumem.AsTensor(b, dtype.Uint8, 8)), must.Get(a.NewTensor(s, dtype.Uint8, 1))
	must.Pass(t, freed.Free())
	folder := folderOf(t, map[string][]byte{"w": []byte("old")})
	path := filepath.Join(folder, "w")
	for want, tensors := range map[string]safetensors.Tensors{
		"reserves":         {"__metadata__": good},
		"UTF-8":            {"\xff": good},
		"freed":            {"a": good, "b": freed},
		"zero value":       {"a": {}},
		"no type for int4": {"a": must.Get(gpumem.AsTensor(b, dtype.Int4, 2))},
		"inside a byte":    {"a": must.Get(gpumem.AsTensor(b, dtype.Float4E2M1, 3))},
	} {
		wantError(t, safetensors.Save(t.Context(), s, path, tensors), want, path)
	}
	wantError(t, safetensors.Save(t.Context(), s, path, nil, safetensors.WithMetadata(map[string]string{"k": "\xff"})), `metadata "k"`)
	wantError(t, safetensors.Save(t.Context(), s, folder, nil), "folder")
	wantError(t, safetensors.Save(t.Context(), s, filepath.Join(folder, "no", "w"), nil), "cannot make a new file")
	wantError(t, safetensors.Save(t.Context(), nil, path, nil), "stream is nil")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, safetensors.Save(ctx, s, path, safetensors.Tensors{"a": good}), "canceled")
	if string(must.Get(os.ReadFile(path))) != "old" || len(must.Get(os.ReadDir(folder))) != 1 {
		t.Error("the old file is not all that is left")
	}
}
