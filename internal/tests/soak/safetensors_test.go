package soak

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

var safetensorsOps = []operation{
	{name: "safetensors/file", weight: 1, run: saveAndLoad(fromFile)},
	{name: "safetensors/direct", weight: 1, run: saveAndLoad(byDirectIO), require: hasDirectIO},
	{name: "safetensors/fs", weight: 1, run: saveAndLoad(fromPlainFS)},
	{name: "safetensors/http", weight: 1, run: saveAndLoad(overHTTP)},
	{name: "safetensors/convert", weight: 3, run: withOne(anything, convertIntoACorner)},
}

// stored is an open model, and the option that says how to read it.
type stored struct {
	*safetensors.Model
	reads safetensors.LoadOption
	close func() error
}

// opener opens the worker's file in one of the ways that a load can read.
type opener func(*worker) stored

func (w *worker) fileName() string { return strings.ReplaceAll(w.name, " ", "-") + ".safetensors" }

func (w *worker) filePath() string { return filepath.Join(w.folder, w.fileName()) }

func fromFile(w *worker) stored {
	model := must.Get(safetensors.Open(w.filePath()))
	return stored{Model: model, close: model.Close}
}

func hasDirectIO(w *world) error {
	f := must.Get(os.CreateTemp(w.folder, "probe"))
	defer f.Close()
	return pagecache.Bypass(f)
}

func byDirectIO(w *worker) stored {
	s := fromFile(w)
	s.reads = safetensors.WithDirectIO(true)
	return s
}

// plainFS has files that can only be read from their start.
type plainFS struct{ fs.FS }

func (p plainFS) Open(name string) (fs.File, error) {
	f, err := p.FS.Open(name)
	if err != nil {
		return nil, err
	}
	return struct{ fs.File }{f}, nil
}

func fromPlainFS(w *worker) stored {
	model := must.Get(safetensors.OpenFS(plainFS{os.DirFS(w.folder)}, w.fileName()))
	return stored{Model: model, close: model.Close}
}

func overHTTP(w *worker) stored {
	fsys, name, err := httpfs.New(w.ctx, w.files.URL+"/"+w.fileName(), httpfs.WithRetries(20, time.Millisecond))
	w.ok(err)
	model := must.Get(safetensors.OpenFS(fsys, name))
	return stored{Model: model, close: func() error { return errors.Join(model.Close(), fsys.Close()) }}
}

// openFileServer starts a server on loopback that refuses some requests, and cuts some replies short.
func (w *world) openFileServer() {
	files := http.FileServer(http.Dir(w.folder))
	w.files = httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		switch rand.IntN(10) {
		case 0:
			reply.WriteHeader(http.StatusServiceUnavailable)
		case 1:
			files.ServeHTTP(cutShort{reply}, request)
		default:
			files.ServeHTTP(reply, request)
		}
	}))
}

type cutShort struct{ http.ResponseWriter }

func (c cutShort) Write(data []byte) (int, error) {
	_, _ = c.ResponseWriter.Write(data[:len(data)/2]) // The connection is about to end anyway.
	_ = http.NewResponseController(c.ResponseWriter).Flush()
	panic(http.ErrAbortHandler)
}

// saveAndLoad loads one tensor into new memory, and some columns of the other back over their item.
func saveAndLoad(open opener) func(*worker) bool {
	return withTwo(anything, func(w *worker, flatItem, matrixItem *item) bool {
		flat, rows := w.part(flatItem.piece), w.upTo(min(len(matrixItem.want), 100))
		width := len(matrixItem.want) / rows
		tensors := map[string]gpumem.Tensor{"flat": flat.tensor(), "matrix": matrixItem.tensor(rows, width)}
		w.do(func() error { return safetensors.Save(w.ctx, w.s, w.filePath(), tensors) })
		defer os.Remove(w.filePath())
		model := open(w)
		defer func() { w.ok(model.close()) }()

		// However much of a cancelled load lands, the contents stay the same. None may land after the next load.
		ctx, cancel := w.soon()
		defer cancel()
		w.do(func() error { return model.LoadInto(ctx, w.s, tensors, model.reads) }, context.DeadlineExceeded)

		count := w.upTo(width)
		start := w.rng.IntN(width - count + 1)
		w.note("  columns %d+%d of %d rows of %v", start, count, rows, matrixItem.buf)
		columns := safetensors.WithParts(func(safetensors.Info) safetensors.Part { return safetensors.Range(1, start, count) })
		w.do(func() error {
			return model.LoadInto(w.ctx, w.s, map[string]gpumem.Tensor{"matrix": matrixItem.tensor(rows, count)}, columns, model.reads)
		})
		for row := range rows {
			copy(matrixItem.want[row*count:][:count], matrixItem.want[row*width+start:])
		}

		from := pick(w, w.pressed)
		loaded, err := model.Load(w.ctx, w.s, from.Allocator, safetensors.WithNames("flat"), model.reads)
		if !w.ok(err, gpumem.ErrOutOfMemory) {
			return false
		}
		copy(w.adopt(loaded["flat"].Buffer(), from).want, flat.want)
		return true
	})
}

// floatNames are the types that a load converts, with their names in a file.
var floatNames = map[dtype.Type]string{dtype.Float32: "F32", dtype.Float16: "F16", dtype.BFloat16: "BF16"}

func (w *worker) anyFloat() (t dtype.Type, width int) {
	types := []dtype.Type{dtype.Float32, dtype.BFloat16, dtype.Float16}
	if w.onStandIn() { // Its imitation of the kernel has no float16.
		types = types[:2]
	}
	t = pick(w, types)
	return t, t.Bits() / 8
}

// writeFloats stores the matrix "x" at any alignment, and returns its values. They are finite in every type.
func (w *worker) writeFloats(rows, columns int) []float32 {
	t, width := w.anyFloat()
	data, values := make([]byte, rows*columns*width), make([]float32, rows*columns)
	w.scramble(data)
	for top := width - 1; top < len(data); top += width {
		data[top] &^= 0x40 // the exponent's highest bit
	}
	w.ok(dtype.Decode(values, t, data))
	header := fmt.Sprintf(`{"x":{"dtype":%q,"shape":[%d,%d],"data_offsets":[0,%d]}}%*s`, floatNames[t], rows, columns, len(data), w.upTo(16), "")
	w.note("  %s", header)
	file := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	w.ok(os.WriteFile(w.filePath(), append(file, data...), 0o600))
	return values
}

// convertIntoACorner must leave the rest of the item as it is.
func convertIntoACorner(w *worker, it *item) bool {
	const mostBytes = 8 * mib // which keeps the model's conversion short
	t, width := w.anyFloat()
	p := w.aligned(w.window(it.piece, min(len(it.want), mostBytes)))
	if len(p.want) == 0 {
		return false
	}
	slotRows := w.upTo(min(len(p.want)/width, 500))
	slotColumns := len(p.want) / width / slotRows
	rows, columns := slotRows, slotColumns
	if w.chance(2) {
		rows, columns = w.upTo(rows), 1+w.rng.IntN(columns)
	}
	values := w.writeFloats(rows, columns)
	defer os.Remove(w.filePath())
	model := pick(w, []opener{fromFile, fromPlainFS, overHTTP})(w)
	slot := must.Get(gpumem.AsTensor(p.buf, t, slotRows, slotColumns))
	w.note("  into %v", slot)
	if w.chance(3) {
		w.stall(w.s)
		w.fill(w.part(p))
	}
	w.do(func() error {
		return model.LoadInto(w.ctx, w.s, safetensors.Tensors{"x": slot}, safetensors.WithConversion(), safetensors.WithCorners())
	})
	for row := range rows {
		w.ok(dtype.Encode(p.want[row*slotColumns*width:][:columns*width], t, values[row*columns:][:columns]))
	}
	w.verify(it.piece)
	return w.ok(model.close())
}
