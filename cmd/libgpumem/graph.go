//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"errors"

	"github.com/gpumem/gpumem/internal/engine"
)

var graphPools = handles[engine.GraphPool]{noun: "graph pool"}

//export gpumem_go_graph_pool_create
func gpumem_go_graph_pool_create(handle C.gpumem_device, out *C.gpumem_graph_pool) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		err := required("graph_pool", out)
		if err == nil {
			*out = graphPools.add(d.NewGraphPool())
		}
		return err
	})
}

//export gpumem_go_graph_pool_begin
func gpumem_go_graph_pool_begin(handle C.gpumem_graph_pool) C.gpumem_status {
	return graphPools.with(handle, (*engine.GraphPool).Begin)
}

//export gpumem_go_graph_pool_end
func gpumem_go_graph_pool_end(handle C.gpumem_graph_pool) C.gpumem_status {
	return graphPools.with(handle, (*engine.GraphPool).End)
}

//export gpumem_go_graph_alloc
func gpumem_go_graph_alloc(handle C.gpumem_graph_pool, from C.gpumem_pool, size, alignment C.size_t, stream C.uintptr_t, out *C.uintptr_t) C.gpumem_status {
	return graphPools.with(handle, func(g *engine.GraphPool) error {
		p, err := pools.get(from)
		if err = errors.Join(err, required("ptr", out)); err != nil {
			return err
		}
		addr, err := g.Alloc(p, uintptr(stream), sizeOf(size), sizeOf(alignment))
		*out = C.uintptr_t(addr)
		return err
	})
}

//export gpumem_go_graph_pool_restore
func gpumem_go_graph_pool_restore(handle C.gpumem_graph_pool, first *C.const_block, count C.size_t) C.gpumem_status {
	return graphPools.with(handle, func(g *engine.GraphPool) error {
		given, err := blockArrayOf(first, count)
		if err != nil {
			return err
		}
		blocks := make([]engine.Block, given.count)
		for i := range blocks {
			b, err := readFields("blocks", given.at(i), given.stride)
			if err != nil {
				return err
			}
			blocks[i] = engine.Block{Addr: b.ptr, Requested: sizeOf(b.requested), Size: sizeOf(b.size), Pool: pools.find(b.pool), Stream: b.stream}
		}
		return g.Restore(blocks)
	})
}

//export gpumem_go_graph_pool_close
func gpumem_go_graph_pool_close(handle C.gpumem_graph_pool) C.gpumem_status {
	return graphPools.with(handle, func(g *engine.GraphPool) error {
		err := g.Close()
		if err == nil {
			graphPools.remove(g)
		}
		return err
	})
}
