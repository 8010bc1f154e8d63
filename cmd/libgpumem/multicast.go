//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/multicast"
)

// memory has either blocks or a pool.
type memory struct {
	job    *job
	blocks *multicast.Memory
	group  *group.Group // of the blocks alone, as a pool has its own; see job.close
	pool   *userBuffers
}

var (
	memories = handles[memory]{noun: "multicast memory or pool of user buffers"}

	errNeedsBlocks = invalid("this is a pool of user buffers; the call needs memory from gpumem_multicast_create")
)

func (j *job) memories() (open []*memory) {
	for m := range memories.all {
		if m.job == j {
			open = append(open, m)
		}
	}
	return open
}

func addMemory(m *memory) C.gpumem_multicast {
	C.watch_exit() // again, to come before the end of an engine that has started since the device was opened
	return memories.add(m)
}

//export gpumem_go_multicast_create
func gpumem_go_multicast_create(handle C.gpumem_group, given *C.const_multicast_config, out *C.gpumem_multicast) C.gpumem_status {
	return jobs.with(handle, func(j *job) error {
		config, err := readSized("config", given)
		if err = cmp.Or(err, required("memory", out)); err != nil {
			return err
		}
		own, err := j.Split(context.Background(), 0, 0)
		if err != nil {
			return err
		}
		blocks, err := multicast.Alloc(context.Background(), own, j.dev.public, sizeOf(config.size), j.options()...)
		if err != nil {
			return errors.Join(err, own.Close())
		}
		*out = addMemory(&memory{job: j, blocks: blocks, group: own})
		return nil
	})
}

//export gpumem_go_multicast_address
func gpumem_go_multicast_address(handle C.gpumem_multicast, rank C.int32_t, offset, size C.size_t, out *C.uintptr_t) C.gpumem_status {
	return memories.with(handle, func(m *memory) (err error) {
		var view gpumem.Buffer
		switch {
		case out == nil:
			return required("ptr", out)
		case m.blocks == nil:
			return errNeedsBlocks
		case rank == C.GPUMEM_ALL_RANKS:
			view, err = m.blocks.Multicast()
		default:
			view, err = m.blocks.Peer(int(rank))
		}
		if err != nil {
			return err
		}
		if length := C.size_t(view.Len()); offset > length || size > length-offset {
			return invalid("%d bytes from byte %d on do not fit in a block of %d", size, offset, length)
		}
		start, err := addressOf(view)
		if err == nil {
			*out = C.uintptr_t(start + uintptr(offset))
		}
		return err
	})
}

func addressOf(b gpumem.Buffer) (uintptr, error) { return core.Handle(b).Buffer().Addr() }

//export gpumem_go_multicast_describe
func gpumem_go_multicast_describe(handle C.gpumem_multicast, out *C.gpumem_multicast_info) C.gpumem_status {
	return memories.with(handle, func(m *memory) error {
		var state fmt.Stringer = m.blocks.Info()
		if m.pool != nil {
			state = m.pool.Stats()
		}
		var info C.gpumem_multicast_info
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&info.description)), len(info.description)-1), strings.ReplaceAll(state.String(), "\n", " "))
		return writeSized("info", out, info)
	})
}
