//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/multicast"
)

// rawTensor is a gpumem_tensor whose address Go does not follow.
type rawTensor struct {
	ptr   uintptr
	dtype *C.char
	rank  C.size_t
	shape [core.MaxRank]C.int64_t
}

var _ [C.sizeof_gpumem_tensor]byte = [unsafe.Sizeof(rawTensor{})]byte{}

func rawTensorOf(t *C.const_tensor) *rawTensor { return (*rawTensor)(unsafe.Pointer(t)) }

// layout is the type, the shape and the bytes.
func (t *rawTensor) layout() (elem dtype.Type, dims []int, size int, err error) {
	if t == nil || t.dtype == nil {
		return 0, nil, 0, invalid("it is missing")
	}
	if elem, err = dtype.Parse(C.GoString(t.dtype)); err != nil {
		return 0, nil, 0, invalid("%w", err)
	}
	if t.rank > core.MaxRank {
		return 0, nil, 0, invalid("it has %d dimensions; the most is %d", t.rank, core.MaxRank)
	}
	dims, count := make([]int, t.rank), 1
	for i := range dims {
		if dims[i] = int(t.shape[i]); dims[i] < 0 || dims[i] > core.MaxSize/max(count, 1) {
			return 0, nil, 0, invalid("the shape %v has a negative dimension, or is too large", t.shape[:t.rank])
		}
		count *= dims[i]
	}
	size, err = elem.Size(count)
	return elem, dims, size, err
}

// shared is a tensor that other ranks reach, and the memory whose collectives take it. That is nil for an empty tensor of a pool.
func (w work) shared(name string, t *rawTensor) (gpumem.Tensor, *multicast.Memory, error) {
	var owner *multicast.Memory
	x, err := tensorOf(name, t, func(size int) (b gpumem.Buffer, err error) {
		b, owner, err = w.find(t.ptr, size)
		return b, err
	})
	return x, owner, err
}

// private is a tensor in any memory of the device, or the zero Tensor if it is left out.
func (w work) private(name string, t *rawTensor) (gpumem.Tensor, error) {
	if t.dtype == nil {
		return gpumem.Tensor{}, nil
	}
	return tensorOf(name, t, func(size int) (gpumem.Buffer, error) {
		if b, _, err := w.find(t.ptr, size); err == nil {
			return b, nil
		}
		b, err := w.job.dev.foreign.View(w.job.dev.Core(), t.ptr, size)
		return gpumem.Buffer(b.Handle()), err
	})
}

func tensorOf(name string, t *rawTensor, find func(size int) (gpumem.Buffer, error)) (x gpumem.Tensor, err error) {
	elem, dims, size, err := t.layout()
	var b gpumem.Buffer
	if err == nil {
		b, err = find(size)
	}
	if err == nil {
		x, err = gpumem.AsTensor(b, elem, dims...)
	}
	if err != nil {
		return x, fmt.Errorf("tensor %s: %w", name, err)
	}
	return x, nil
}

// find is a view of bytes in this rank's block, or in an acquired buffer. Engines give empty tensors any address.
func (w work) find(addr uintptr, size int) (gpumem.Buffer, *multicast.Memory, error) {
	if w.pool == nil {
		local, err := w.blocks.Local()
		if err != nil {
			return local, nil, err
		}
		if part, inside := partOf(local, addr, size); inside {
			return part, w.blocks, nil
		}
		return local, nil, invalid("it does not lie inside this rank's block; copy it there")
	}
	if size == 0 {
		empty, err := w.job.dev.foreign.Empty(w.job.dev.Core())
		return gpumem.Buffer(empty.Handle()), nil, err
	}
	b, slot, found := w.pool.around(addr)
	part, inside := partOf(b, addr, size)
	if !found || !inside {
		return part, nil, invalid("it does not lie inside an acquired buffer of this pool; acquire one and copy into it")
	}
	return part, slot.Memory, nil
}

func partOf(whole gpumem.Buffer, addr uintptr, size int) (part gpumem.Buffer, inside bool) {
	start, err := addressOf(whole)
	if size == 0 {
		addr = start
	}
	if err != nil || addr-start > uintptr(whole.Len()) || size > whole.Len()-int(addr-start) {
		return part, false
	}
	part, err = whole.Slice(int(addr-start), size)
	return part, err == nil
}
