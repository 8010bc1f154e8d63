//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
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
	ptr             uintptr
	requested, size C.size_t
	pool            C.gpumem_pool
	graphPool       C.gpumem_graph_pool
	stream          uintptr
}

var _ [C.sizeof_gpumem_block]byte = [unsafe.Sizeof(rawBlock{})]byte{}

func rawBlockOf(b engine.Block) rawBlock {
	return rawBlock{b.Addr, C.size_t(b.Requested), C.size_t(b.Size), pools.of(b.Pool), graphPools.of(b.Graphs), b.Stream}
}

//export gpumem_go_find_block
func gpumem_go_find_block(ptr C.uintptr_t, out *C.gpumem_block) C.gpumem_status {
	return call(func() error {
		b, err := table.Find(uintptr(ptr))
		if err = cmp.Or(required("block", out), err); err == nil {
			*(*rawBlock)(unsafe.Pointer(out)) = rawBlockOf(b)
		}
		return err
	})
}

//export gpumem_go_list_blocks
func gpumem_go_list_blocks(handle C.gpumem_device, graphs C.gpumem_graph_pool, first *C.gpumem_block, capacity C.size_t, count *C.size_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		out, err := sliceOf("blocks", (*rawBlock)(unsafe.Pointer(first)), capacity)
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
		for i, b := range blocks[:min(len(blocks), len(out))] {
			out[i] = rawBlockOf(b)
		}
		*count = C.size_t(len(blocks))
		return nil
	})
}
