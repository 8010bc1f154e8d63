package faults

import (
	"bytes"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/safetensors"
)

func TestSweepSafetensorsParts(t *testing.T) {
	sweep(t, func(r *session) {
		x, half := r.tensor(2, 8), r.tensor(2, 4)
		data := r.scribble(x)
		var file bytes.Buffer
		check(safetensors.Write(r.Ctx, r.S, &file, map[string]gpumem.Tensor{"x": x}))
		model := must(safetensors.NewModel(bytes.NewReader(file.Bytes()), int64(file.Len())))
		right := safetensors.WithParts(func(safetensors.Info) safetensors.Part { return safetensors.Split(1, 1, 2) })
		check(model.LoadInto(r.Ctx, r.S, map[string]gpumem.Tensor{"x": half}, right))
		check(r.holds(r.S, half.Buffer(), slices.Concat(data[4:8], data[12:])))
	})
}

func encoded(t dtype.Type, values ...float32) []byte {
	data := make([]byte, len(values)*t.Bits()/8)
	check(dtype.Encode(data, t, values))
	return data
}

const smallModel = "model.safetensors"

// smallFolder has the bytes "raw" and the 2×2 float32s "x".
func smallFolder(t *testing.T) fs.FS {
	r := testdev.NewRig(t)
	raw, x := r.Tensor(gpumem.Host, dtype.Uint8, 5), r.Tensor(gpumem.Host, dtype.Float32, 2, 2)
	r.Write(raw.Buffer(), []byte("bytes"))
	r.Write(x.Buffer(), encoded(dtype.Float32, 1, 2, 3, 4))
	var file bytes.Buffer
	r.OK(safetensors.Write(r.Ctx, r.S, &file, map[string]gpumem.Tensor{"raw": raw, "x": x}), r.S.Sync(r.Ctx))
	return fstest.MapFS{smallModel: {Data: file.Bytes()}}
}

func (r *session) loadAndConvert(fsys fs.FS, name string) {
	model := must(safetensors.OpenFS(fsys, name))
	r.atEnd(model.Close)
	loaded := must(model.Load(r.Ctx, r.S, r.Dev.Allocator(gpumem.GPU), safetensors.WithDType(dtype.BFloat16)))
	r.atEnd(loaded.Free)
	check(r.holds(r.S, loaded["raw"].Buffer(), []byte("bytes")))
	check(r.holds(r.S, loaded["x"].Buffer(), encoded(dtype.BFloat16, 1, 2, 3, 4)))

	slot := r.keep(must(r.S.NewTensor(dtype.BFloat16, 2, 3)))
	check(slot.Buffer().Fill(r.S, 0))
	check(model.LoadInto(r.Ctx, r.S, safetensors.Tensors{"x": slot}, safetensors.WithConversion(), safetensors.WithCorners()))
	check(r.holds(r.S, slot.Buffer(), encoded(dtype.BFloat16, 1, 2, 0, 3, 4, 0)))
}

// plainFS has files that can only be read from their start.
type plainFS struct{ fs.FS }

func (p plainFS) Open(name string) (fs.File, error) {
	f, err := p.FS.Open(name)
	return struct{ fs.File }{f}, err
}

func TestSweepConvertingFromAFileSystem(t *testing.T) {
	folder := plainFS{smallFolder(t)}
	sweepWithTheStandIn(t, func(r *session) { r.loadAndConvert(folder, smallModel) })
}

func TestSweepConvertingOverHTTP(t *testing.T) {
	folder := smallFolder(t)
	sweep(t, func(r *session) {
		server := httptest.NewServer(http.FileServerFS(folder))
		r.atEnd(func() error { server.Close(); return nil })
		fsys, name, err := httpfs.New(r.Ctx, server.URL+"/"+smallModel)
		check(err)
		r.atEnd(fsys.Close)
		r.loadAndConvert(fsys, name)
	})
}
