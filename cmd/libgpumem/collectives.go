//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/multicast"
)

// work is one call that names a memory and a stream.
type work struct {
	*memory
	stream *gpumem.Stream
}

// capturing asks the driver.
func (w work) capturing() (bool, error) {
	s := (*core.Stream)(w.stream)
	if s.Handle() == 0 { // It cannot be captured, and CUDA refuses the question while a blocking stream is.
		return false, nil
	}
	_, captured, err := s.CaptureState()
	return captured, err
}

// onStream is memories.with for such a call. On the host device it waits for the work.
func onStream(handle C.gpumem_multicast, stream C.uintptr_t, body func(work) error) C.gpumem_status {
	return memories.with(handle, func(m *memory) (err error) {
		if s := m.job.hostStream; s == nil {
			err = m.job.dev.OnStream(uintptr(stream), func(s *core.Stream) error { return body(work{m, (*gpumem.Stream)(s)}) })
		} else if err = body(work{m, s}); err == nil {
			err = s.Sync(context.Background())
		}
		if err != nil && errors.Is(m.job.Err(), group.ErrFailed) {
			return m.job.Err() // It is the cause of a device fault too.
		}
		return err
	})
}

func onBlocks(handle C.gpumem_multicast, stream C.uintptr_t, body func(*multicast.Memory, *gpumem.Stream) error) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		if w.blocks == nil {
			return errNeedsBlocks
		}
		return body(w.blocks, w.stream)
	})
}

// onTensor is for a collective that pools lack, which the memory of the tensor's slot then takes.
func onTensor(handle C.gpumem_multicast, stream C.uintptr_t, given *C.const_tensor,
	body func(*multicast.Memory, *gpumem.Stream, gpumem.Tensor) error,
) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		x, owner, err := w.shared("x", given)
		if err != nil || owner == nil {
			return err
		}
		return body(owner, w.stream, x)
	})
}

//export gpumem_go_multicast_signal
func gpumem_go_multicast_signal(handle C.gpumem_multicast, stream C.uintptr_t, to C.int32_t) C.gpumem_status {
	return onBlocks(handle, stream, func(m *multicast.Memory, s *gpumem.Stream) error { return m.Signal(s, int(to)) })
}

//export gpumem_go_multicast_wait
func gpumem_go_multicast_wait(handle C.gpumem_multicast, stream C.uintptr_t, from C.int32_t) C.gpumem_status {
	return onBlocks(handle, stream, func(m *multicast.Memory, s *gpumem.Stream) error { return m.Wait(s, int(from)) })
}

//export gpumem_go_multicast_barrier
func gpumem_go_multicast_barrier(handle C.gpumem_multicast, stream C.uintptr_t) C.gpumem_status {
	return onBlocks(handle, stream, (*multicast.Memory).Barrier)
}

//export gpumem_go_all_reduce
func gpumem_go_all_reduce(handle C.gpumem_multicast, stream C.uintptr_t, given *C.const_tensor) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		x, _, err := w.shared("x", given)
		switch {
		case err != nil:
			return err
		case w.pool != nil:
			return w.pool.AllReduce(context.Background(), w.stream, x)
		}
		return w.blocks.AllReduce(w.stream, x)
	})
}

//export gpumem_go_broadcast
func gpumem_go_broadcast(handle C.gpumem_multicast, stream C.uintptr_t, x *C.const_tensor, root C.int32_t) C.gpumem_status {
	return onTensor(handle, stream, x, func(m *multicast.Memory, s *gpumem.Stream, x gpumem.Tensor) error {
		return m.Broadcast(s, x, int(root))
	})
}

//export gpumem_go_all_gather
func gpumem_go_all_gather(handle C.gpumem_multicast, stream C.uintptr_t, x *C.const_tensor) C.gpumem_status {
	return onTensor(handle, stream, x, (*multicast.Memory).AllGather)
}
