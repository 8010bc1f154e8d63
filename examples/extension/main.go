//go:build cgo

// Extension is a Go library that trades tensors with PyTorch in one process, without copying. trade.py drives it:
//
//	go build -buildmode=c-shared -o extension.so ./examples/extension
//	python3 examples/extension/trade.py ./extension.so
//
// cgo only exports the functions. Each returns NULL, or an error's text for the caller to free.
package main

// #include <stdint.h>
import "C"

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/dtype"
)

var (
	ctx    = context.Background()
	dev    *gpumem.Device
	stream *gpumem.Stream
)

func main() {}

func report(err error) *C.char {
	if err == nil {
		return nil
	}
	return C.CString(err.Error())
}

// Open says which DLPack device and stream the library works on.
//
//export Open
func Open(deviceType, deviceID, streamName *C.int64_t) *C.char {
	var err error
	if dev, err = gpumem.Open(""); err != nil {
		return report(err)
	}
	if stream, err = dev.NewStream(); err != nil {
		return report(err)
	}
	probe, err := stream.NewTensor(dtype.Uint8, 0)
	if err != nil {
		return report(err)
	}
	kind, id := dlpack.DeviceOf(probe)
	*deviceType, *deviceID, *streamName = C.int64_t(kind), C.int64_t(id), C.int64_t(dlpack.StreamOf(stream))
	return report(probe.Free())
}

// Ramp gives the caller a matrix that counts from 0, for use on the caller's stream.
//
//export Ramp
func Ramp(rows, columns, consumer C.int64_t, versioned bool, out *C.uintptr_t) *C.char {
	t, err := stream.NewTensor(dtype.Float32, int(rows), int(columns))
	if err != nil {
		return report(err)
	}
	defer t.Free() // The export keeps the memory.
	values := make([]float32, t.Len())
	for i := range values {
		values[i] = float32(i)
	}
	if err := gpumem.Upload(ctx, stream, t, values); err != nil {
		return report(err)
	}

	on := dlpack.WithConsumerStream(dlpack.Stream(consumer))
	if versioned {
		m, err := dlpack.Export(ctx, stream, t, on)
		*out = C.uintptr_t(m)
		return report(err)
	}
	m, err := dlpack.ExportLegacy(ctx, stream, t, on)
	*out = C.uintptr_t(m)
	return report(err)
}

// Drain adds up the caller's float32 tensor, and sets it to zero in place.
//
//export Drain
func Drain(managed C.uintptr_t, versioned bool, sum *C.double) *C.char {
	t, err := take(uintptr(managed), versioned)
	if err != nil {
		return report(err)
	}
	defer t.Free() // This leads to the caller's deleter.
	values := make([]float32, t.Len())
	if err := gpumem.Download(ctx, stream, values, t); err != nil {
		return report(err)
	}
	*sum = 0
	for _, value := range values {
		*sum += C.double(value)
	}
	return report(errors.Join(gpumem.Fill(stream, t, float32(0)), stream.Sync(ctx)))
}

func take(managed uintptr, versioned bool) (gpumem.Tensor, error) {
	if versioned {
		return dlpack.Import(stream, dlpack.Versioned(managed))
	}
	return dlpack.ImportLegacy(stream, dlpack.Legacy(managed))
}

// InUse is the bytes that Go's tensors take.
//
//export InUse
func InUse(bytes *C.int64_t) *C.char {
	*bytes = C.int64_t(dev.Stats().Kinds[gpumem.GPU].InUse)
	return nil
}

// Close fails while the caller still has one of Go's tensors.
//
//export Close
func Close() *C.char { return report(dev.Close()) }
