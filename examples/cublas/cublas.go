package main

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
)

// cublas is a cuBLAS handle that works on one stream.
type cublas struct {
	stream *gpumem.Stream
	handle uintptr

	create    func(handle *uintptr) int32
	destroy   func(handle uintptr) int32
	setStream func(handle, stream uintptr) int32
	sgemm     func(handle uintptr, transA, transB, m, n, k int32, alpha *float32, a uintptr, lda int32,
		b uintptr, ldb int32, beta *float32, c uintptr, ldc int32) int32
}

func openCUBLAS(library string, s *gpumem.Stream) (*cublas, error) {
	blas := &cublas{stream: s}
	err := bind(library, map[string]any{
		"cublasCreate_v2": &blas.create, "cublasDestroy_v2": &blas.destroy,
		"cublasSetStream_v2": &blas.setStream, "cublasSgemm_v2": &blas.sgemm,
	})
	if err != nil {
		return nil, fmt.Errorf("load cuBLAS: %w; give the path of libcublas.so with -library", err)
	}
	if err := blas.call("cublasCreate", func() int32 { return blas.create(&blas.handle) }); err != nil {
		return nil, err
	}
	if err := blas.call("cublasSetStream", func() int32 { return blas.setStream(blas.handle, s.Handle()) }); err != nil {
		return nil, errors.Join(err, blas.close())
	}
	return blas, nil
}

// call runs fn on a thread whose current device is ours, which is where a CUDA library looks for it.
func (blas *cublas) call(name string, fn func() int32) error {
	return blas.stream.Device().Do(func() error {
		if status := fn(); status != 0 {
			return fmt.Errorf("%s failed with cuBLAS status %d", name, status)
		}
		return nil
	})
}

// matmul queues c = a b.
func (blas *cublas) matmul(c, a, b gpumem.Tensor) error {
	// Ptr notes the stream, so the tensors may be freed as soon as the work is queued.
	aPtr, aErr := a.Ptr(blas.stream)
	bPtr, bErr := b.Ptr(blas.stream)
	cPtr, cErr := c.Ptr(blas.stream)
	if err := errors.Join(aErr, bErr, cErr); err != nil {
		return err
	}
	rows, inner, columns := int32(a.Dim(0)), int32(a.Dim(1)), int32(b.Dim(1))
	one, zero := float32(1), float32(0)
	// cuBLAS reads a row-major matrix as its transpose, so it is asked for b a.
	return blas.call("cublasSgemm", func() int32 {
		const asIs = 0
		return blas.sgemm(blas.handle, asIs, asIs, columns, rows, inner, &one, bPtr, columns, aPtr, inner, &zero, cPtr, columns)
	})
}

func (blas *cublas) close() error {
	return blas.call("cublasDestroy", func() int32 { return blas.destroy(blas.handle) })
}
