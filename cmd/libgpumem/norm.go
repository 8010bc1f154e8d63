//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/multicast"
)

// rawNorm is a gpumem_norm of rawTensors.
type rawNorm struct {
	_                                                        C.size_t
	x, out, weight, bias, residual, residualOut, blockScales rawTensor
	epsilon, scale                                           float32
}

var _ [C.sizeof_gpumem_norm]byte = [unsafe.Sizeof(rawNorm{})]byte{}

//export gpumem_go_all_reduce_norm
func gpumem_go_all_reduce_norm(handle C.gpumem_multicast, stream C.uintptr_t, given *C.const_norm) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		raw, err := readSized("norm", (*rawNorm)(unsafe.Pointer(given)))
		shared := func(name string, t *rawTensor) gpumem.Tensor {
			x, _, bad := w.shared(name, t)
			err = cmp.Or(err, bad)
			return x
		}
		private := func(name string, t *rawTensor) gpumem.Tensor {
			x, bad := w.private(name, t)
			err = cmp.Or(err, bad)
			return x
		}
		x, out := shared("x", &raw.x), shared("out", &raw.out)
		norm := multicast.Norm{
			Weight: private("weight", &raw.weight), Bias: private("bias", &raw.bias),
			Residual: private("residual", &raw.residual), ResidualOut: private("residual_out", &raw.residualOut),
			Epsilon: raw.epsilon, Scale: raw.scale,
		}
		if raw.blockScales.dtype != nil {
			norm.BlockScales = shared("block_scales", &raw.blockScales)
		}
		switch {
		case err != nil:
			return err
		case w.pool != nil:
			return w.pool.AllReduceNorm(context.Background(), w.stream, out, x, norm)
		}
		return w.blocks.AllReduceNorm(w.stream, out, x, norm)
	})
}

//export gpumem_go_gather_residual
func gpumem_go_gather_residual(handle C.gpumem_multicast, stream C.uintptr_t, given *C.const_tensor) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		residual, _, err := w.shared("residual", rawTensorOf(given))
		switch {
		case err != nil:
			return err
		case w.pool != nil:
			return w.pool.GatherResidual(context.Background(), w.stream, residual)
		}
		return w.blocks.GatherResidual(w.stream, residual)
	})
}

//export gpumem_go_block_scales_size
func gpumem_go_block_scales_size(tokens, hidden C.size_t, out *C.size_t) C.gpumem_status {
	return call(func() error {
		if max(tokens, hidden) > math.MaxInt32 {
			return invalid("no tensor has %d tokens of %d elements", tokens, hidden)
		}
		err := required("size", out)
		if err == nil {
			*out = C.size_t(multicast.BlockScalesLen(int(tokens), int(hidden)))
		}
		return err
	})
}
