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
	_     C.size_t
	ptr   uintptr
	dtype *C.char
	ndim  C.size_t
	shape [core.MaxRank]C.int64_t
}

var _ [C.sizeof_gpumem_tensor]byte = [unsafe.Sizeof(rawTensor{})]byte{}

// layout is the type, the shape and the bytes.
func (t *rawTensor) layout() (elem dtype.Type, dims []int, size int, err error) {
	if t.dtype == nil {
		return 0, nil, 0, invalid("its dtype is NULL")
	}
	if t.ndim > core.MaxRank {
		return 0, nil, 0, invalid("it has %d dimensions; the most is %d", t.ndim, core.MaxRank)
	}
	dims = make([]int, t.ndim)
	for i := range dims {
		dims[i] = int(t.shape[i])
	}
	if elem, err = dtype.Parse(C.GoString(t.dtype)); err == nil {
		size, err = core.TensorSize(elem, dims)
	}
	if err != nil {
		return 0, nil, 0, invalid("%w", err)
	}
	return elem, dims, size, nil
}

// shared is a tensor that other ranks reach, and the memory whose collectives take it. That is nil for an empty tensor of a pool.
func (w work) shared(name string, t *C.const_tensor) (gpumem.Tensor, *multicast.Memory, error) {
	var owner *multicast.Memory
	x, err := tensorOf(name, t, func(addr uintptr, size int) (b gpumem.Buffer, err error) {
		b, owner, err = w.find(addr, size)
		return b, err
	})
	return x, owner, err
}

// private is a tensor in any memory of the device, or the zero Tensor if it is left out.
func (w work) private(name string, t *C.const_tensor) (gpumem.Tensor, error) {
	if t == nil {
		return gpumem.Tensor{}, nil
	}
	return tensorOf(name, t, func(addr uintptr, size int) (gpumem.Buffer, error) {
		if b, _, err := w.find(addr, size); err == nil {
			return b, nil
		}
		if err := table.CheckRange(pools.all, addr, size, true); err != nil {
			return gpumem.Buffer{}, err
		}
		b, err := w.job.dev.foreign.View(w.job.dev.Core(), addr, size)
		return gpumem.Buffer(b.Handle()), err
	})
}

func tensorOf(name string, given *C.const_tensor, find func(addr uintptr, size int) (gpumem.Buffer, error)) (x gpumem.Tensor, err error) {
	t, err := readSized(name, (*rawTensor)(unsafe.Pointer(given)))
	if err != nil {
		return x, err
	}
	elem, dims, size, err := t.layout()
	var b gpumem.Buffer
	if err == nil {
		b, err = find(t.ptr, size)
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
