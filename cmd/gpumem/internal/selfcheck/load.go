package selfcheck

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/safetensors"
)

// The model is one matrix of float32, whose odd sides give every read and every kernel a tail.
const (
	modelFile, matrixName     = "model.safetensors", "matrix"
	matrixRows, matrixColumns = 129, 1027
)

const loadDetail = "a matrix of float32 as it is, and as bfloat16 into the corner of a larger one"

func loadCheck(w *worker) (path, detail string, err error) { return w.loadFromDisk(false) }

func directCheck(w *worker) (path, detail string, err error) { return w.loadFromDisk(true) }

func (w *worker) loadFromDisk(direct bool) (path, detail string, err error) {
	folder, values, err := w.saveMatrix()
	if err != nil {
		return "", "", err
	}
	model, err := safetensors.Open(folder)
	if err != nil {
		return "", "", err
	}
	path, err = w.loadMatrix(model, values, safetensors.WithDirectIO(direct))
	return path, loadDetail, err
}

func httpCheck(w *worker) (path, detail string, err error) {
	folder, values, err := w.saveMatrix()
	if err != nil {
		return "", "", err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", "", fmt.Errorf("%w: the check needs a server on loopback: %w", errors.ErrUnsupported, err)
	}
	server := &http.Server{Handler: http.FileServerFS(os.DirFS(folder)), ReadHeaderTimeout: time.Minute}
	go server.Serve(listener) //nolint:errcheck // The load reports a server that has stopped.
	w.atEnd(server.Close)
	fsys, name, err := httpfs.New(w.ctx, fmt.Sprintf("http://%v/%s", listener.Addr(), modelFile))
	if err != nil {
		return "", "", err
	}
	w.atEnd(fsys.Close)
	model, err := safetensors.OpenFS(fsys, name)
	if err != nil {
		return "", "", err
	}
	path, err = w.loadMatrix(model, values)
	return path, loadDetail + ", from a server on loopback", err
}

func (w *worker) saveMatrix() (folder string, values []float32, err error) {
	values = make([]float32, matrixRows*matrixColumns)
	for i := range values {
		values[i] = float32(rand.NormFloat64())
	}
	folder, folderErr := w.folder()
	x, err := w.dev.Allocator(gpumem.Host).NewTensor(w.s, dtype.Float32, matrixRows, matrixColumns)
	w.atEnd(x.Free)
	if err = cmp.Or(folderErr, err); err == nil {
		err = gpumem.Upload(w.ctx, w.s, x, values)
	}
	if err == nil {
		err = safetensors.Save(w.ctx, w.s, filepath.Join(folder, modelFile), safetensors.Tensors{matrixName: x})
	}
	return folder, values, err
}

// loadMatrix closes the model at the end of the check, and returns how its file was read.
func (w *worker) loadMatrix(model *safetensors.Model, values []float32, opts ...safetensors.LoadOption) (method string, err error) {
	w.atEnd(model.Close)
	opts = append(opts, safetensors.WithReads(func(reads []safetensors.FileRead) {
		for _, read := range reads {
			method = string(read.Method)
		}
	}))
	loaded, err := model.Load(w.ctx, w.s, w.dev.Allocator(gpumem.GPU), opts...)
	if err != nil {
		return method, err
	}
	w.atEnd(loaded.Free)
	if err = w.holds("the matrix", loaded[matrixName], func(i int) float32 { return values[i] }); err == nil {
		err = w.loadIntoACorner(model, values, opts)
	}
	return method, err
}

func (w *worker) loadIntoACorner(model *safetensors.Model, values []float32, opts []safetensors.LoadOption) error {
	const rows, columns, width = matrixRows + 2, matrixColumns + 5, 2
	slot, err := w.newFilled(w.dev.Allocator(gpumem.GPU), rows*columns*width)
	if err != nil {
		return err
	}
	x, err := gpumem.AsTensor(slot.Buffer, dtype.BFloat16, rows, columns)
	for row := 0; row < matrixRows && err == nil; row++ {
		err = dtype.Encode(slot.want[row*columns*width:][:matrixColumns*width], dtype.BFloat16, values[row*matrixColumns:][:matrixColumns])
	}
	if err == nil {
		err = model.LoadInto(w.ctx, w.s, safetensors.Tensors{matrixName: x}, append(opts, safetensors.WithConversion(), safetensors.WithCorners())...)
	}
	if err != nil {
		return err
	}
	return w.verify("the converted matrix and what lies around it", slot.Buffer, slot.want)
}
