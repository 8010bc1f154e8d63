//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/gpumem/gpumem/internal/engine"
)

//export gpumem_go_alloc
func gpumem_go_alloc(handle C.gpumem_pool, size, alignment C.size_t, stream C.uintptr_t, out *C.uintptr_t) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		if err := required("ptr", out); err != nil {
			return err
		}
		addr, err := p.Alloc(uintptr(stream), sizeOf(size), sizeOf(alignment))
		*out = C.uintptr_t(addr)
		return err
	})
}

//export gpumem_go_free
func gpumem_go_free(ptr C.uintptr_t) C.gpumem_status {
	return call(func() error { return table.Free(uintptr(ptr)) })
}

//export gpumem_go_record_stream
func gpumem_go_record_stream(ptr, stream C.uintptr_t) C.gpumem_status {
	return call(func() error { return table.RecordStream(uintptr(ptr), uintptr(stream)) })
}

// rawBlock is a gpumem_block whose pointers Go does not follow.
type rawBlock struct {
	structSize      C.size_t
	ptr             uintptr
	requested, size C.size_t
	pool            C.gpumem_pool
	graphPool       C.gpumem_graph_pool
	stream          uintptr
}

var _ [C.sizeof_gpumem_block]byte = [unsafe.Sizeof(rawBlock{})]byte{}

func rawBlockOf(b engine.Block) rawBlock {
	return rawBlock{0, b.Addr, C.size_t(b.Requested), C.size_t(b.Size), pools.of(b.Pool), graphPools.of(b.Graphs), b.Stream}
}

// blockArray is a C array of blocks, each as long as the first says.
type blockArray struct {
	first         unsafe.Pointer
	count, stride int
}

func blockArrayOf(first *C.gpumem_block, count C.size_t) (blockArray, error) {
	if _, err := sliceOf("blocks", (*byte)(unsafe.Pointer(first)), count); err != nil || count == 0 {
		return blockArray{}, err
	}
	stride, err := structSize("blocks", first)
	return blockArray{unsafe.Pointer(first), int(count), stride}, err
}

func (a blockArray) at(i int) *rawBlock { return (*rawBlock)(unsafe.Add(a.first, i*a.stride)) }

//export gpumem_go_find_block
func gpumem_go_find_block(ptr C.uintptr_t, out *C.gpumem_block) C.gpumem_status {
	return call(func() error {
		b, err := table.Find(uintptr(ptr))
		if err != nil {
			return err
		}
		return writeSized("block", (*rawBlock)(unsafe.Pointer(out)), rawBlockOf(b))
	})
}

//export gpumem_go_list_blocks
func gpumem_go_list_blocks(handle C.gpumem_device, graphs C.gpumem_graph_pool, first *C.gpumem_block, capacity C.size_t, count *C.size_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		out, err := blockArrayOf(first, capacity)
		if err = errors.Join(err, required("count", count)); err != nil {
			return err
		}
		var only *engine.GraphPool
		if graphs != 0 {
			if only, err = graphPools.get(graphs); err != nil {
				return err
			}
		}
		blocks := table.Blocks(func(b *engine.Block) bool { return b.Pool.Device() == d.Device && (only == nil || b.Graphs == only) })
		for i, b := range blocks[:min(len(blocks), out.count)] {
			clear(fieldsOf(out.at(i), out.stride)) // so that a restore finds nothing in fields that are newer than ours
			out.at(i).structSize = C.size_t(out.stride)
			if err := writeSized("blocks", out.at(i), rawBlockOf(b)); err != nil {
				return err
			}
		}
		*count = C.size_t(len(blocks))
		return nil
	})
}
