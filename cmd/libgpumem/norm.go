//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"math"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/multicast"
)

//export gpumem_go_all_reduce_norm
func gpumem_go_all_reduce_norm(handle C.gpumem_multicast, stream C.uintptr_t, given *C.const_norm) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		raw, err := readSized("norm", given)
		shared := func(name string, t *C.const_tensor) gpumem.Tensor {
			x, _, bad := w.shared(name, t)
			err = cmp.Or(err, bad)
			return x
		}
		private := func(name string, t *C.const_tensor) gpumem.Tensor {
			x, bad := w.private(name, t)
			err = cmp.Or(err, bad)
			return x
		}
		x, out := shared("x", raw.x), shared("out", raw.out)
		norm := multicast.Norm{
			Weight: private("weight", raw.weight), Bias: private("bias", raw.bias),
			Residual: private("residual", raw.residual), ResidualOut: private("residual_out", raw.residual_out),
			Epsilon: float32(raw.epsilon), Scale: float32(raw.scale),
		}
		if raw.block_scales != nil {
			norm.BlockScales = shared("block_scales", raw.block_scales)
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
		residual, _, err := w.shared("residual", given)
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
