//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/engine"
	"github.com/gpumem/gpumem/userbuf"
)

// userBuffers knows a pool's acquired buffers by their addresses.
type userBuffers struct {
	*userbuf.Pool

	mu       sync.Mutex
	acquired map[uintptr]userBuffer
}

type userBuffer struct {
	gpumem.Buffer
	captured bool // it was acquired in a capture
}

// keying is held while a stream has a capture key. An acquire in a capture waits for no other rank.
var keying sync.Mutex

//export gpumem_go_userbuf_create
func gpumem_go_userbuf_create(handle C.gpumem_group, given *C.const_userbuf_config, out *C.gpumem_multicast) C.gpumem_status {
	return jobs.with(handle, func(j *job) error {
		config, err := readSized("config", given)
		if err = cmp.Or(err, required("pool", out)); err != nil {
			return err
		}
		p, err := userbuf.New(context.Background(), j.Group, j.dev.public, userbuf.Config{
			BufferSize: sizeOf(config.buffer_size), MinSlots: sizeOf(config.min_slots), MaxSlots: sizeOf(config.max_slots),
			Multicast: j.options(),
		})
		if err == nil {
			*out = addMemory(&memory{job: j, pool: &userBuffers{Pool: p, acquired: map[uintptr]userBuffer{}}})
		}
		return err
	})
}

var errNeedsPool = invalid("this is a block of multicast memory; the call needs a pool from gpumem_userbuf_create")

//export gpumem_go_userbuf_acquire
func gpumem_go_userbuf_acquire(handle C.gpumem_multicast, size C.size_t, stream C.uintptr_t, key C.uint64_t, out *C.uintptr_t) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		if w.pool == nil {
			return errNeedsPool
		}
		capturing, err := w.capturing()
		if err = cmp.Or(required("ptr", out), err); err != nil {
			return err
		}
		if capturing {
			if key == 0 {
				return invalid("the stream is capturing, so capture_key must not be 0; give each graph a number of its own")
			}
			keying.Lock()
			defer keying.Unlock()
			(*core.Stream)(w.stream).SetCaptureKey(uint64(key))
			defer (*core.Stream)(w.stream).SetCaptureKey(0)
		}
		addr, err := w.pool.acquire(w, max(sizeOf(size), 1), capturing) // An empty buffer too needs an address to be released by.
		*out = C.uintptr_t(addr)
		return err
	})
}

func (p *userBuffers) acquire(w work, size int, capturing bool) (uintptr, error) {
	b, err := p.Acquire(context.Background(), w.stream, size)
	if err != nil {
		return 0, err
	}
	addr, err := addressOf(b)
	if err != nil {
		return 0, errors.Join(err, b.Free())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.acquired[addr] = userBuffer{b, capturing}
	return addr, nil
}

//export gpumem_go_userbuf_release
func gpumem_go_userbuf_release(handle C.gpumem_multicast, ptr, stream C.uintptr_t) C.gpumem_status {
	return onStream(handle, stream, func(w work) error {
		if w.pool == nil {
			return errNeedsPool
		}
		return w.pool.release(w, uintptr(ptr))
	})
}

func (p *userBuffers) release(w work, addr uintptr) error {
	capturing, err := w.capturing()
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	b, found := p.acquired[addr]
	switch {
	case !found:
		return fmt.Errorf("release user buffer %#x: %w", addr, engine.ErrUnknownAddress)
	case capturing && !b.captured:
		return invalid("user buffer %#x was acquired before this capture, and its next user would share it with the graph; "+
			"release it after the graph's last launch", addr)
	case !capturing:
		if err := core.Handle(b.Buffer).Buffer().NoteUse((*core.Stream)(w.stream)); err != nil {
			return err
		}
	}
	delete(p.acquired, addr)
	return b.Free()
}

// around finds the acquired buffer whose slot has an address in it.
func (p *userBuffers) around(addr uintptr) (b gpumem.Buffer, slot userbuf.Slot, found bool) {
	if slot, found = p.Find(addr); !found {
		return b, slot, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	acquired, found := p.acquired[slot.Ptr]
	return acquired.Buffer, slot, found
}

// close releases the buffers that are left, as the end of a process must be able to.
func (p *userBuffers) close() (err error) {
	p.mu.Lock()
	for _, b := range p.acquired {
		err = cmp.Or(err, b.Free())
	}
	clear(p.acquired)
	p.mu.Unlock()
	return cmp.Or(p.Close(context.Background()), err)
}
