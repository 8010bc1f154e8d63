//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/engine"
	"github.com/gpumem/gpumem/safetensors"
)

// choose checks the arguments that both loads have.
func (m *model) choose(first *C.const_size, count C.size_t, firstPtr *C.uintptr_t) (chosen []safetensors.Info, ptrs []C.uintptr_t, err error) {
	if ptrs, err = sliceOf("ptrs", firstPtr, count); err != nil {
		return nil, nil, err
	}
	if count > C.size_t(len(m.tensors)) {
		return nil, nil, invalid("%d tensors are asked for, and the model has %d", count, len(m.tensors))
	}
	if first == nil {
		return m.tensors[:count], ptrs, nil
	}
	seen := map[C.const_size]bool{}
	for _, index := range unsafe.Slice(first, count) {
		t, err := m.tensor(index)
		if err != nil {
			return nil, nil, err
		}
		if seen[index] {
			return nil, nil, invalid("tensor number %d is asked for twice", index)
		}
		seen[index], chosen = true, append(chosen, t)
	}
	return chosen, ptrs, nil
}

//export gpumem_go_model_load
func gpumem_go_model_load(handle C.gpumem_model, into C.gpumem_pool, indexes *C.const_size, count C.size_t, out *C.uintptr_t) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		p, err := pools.get(into)
		if err != nil {
			return err
		}
		chosen, ptrs, err := m.choose(indexes, count, out)
		if err != nil {
			return err
		}
		clear(ptrs)
		end, err := p.BeginLoad()
		if err != nil {
			return err
		}
		defer end()
		p.Recover()
		tensors, err := m.load(allocatorOf(p), chosen)
		if err != nil {
			return err
		}
		return handOver(tensors, p, chosen, ptrs)
	})
}

func (m *model) load(a *gpumem.Allocator, chosen []safetensors.Info) (safetensors.Tensors, error) {
	s, err := a.Device().NewStream()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	names := make([]string, len(chosen))
	for i, t := range chosen {
		names[i] = t.Name
	}
	return m.Load(m.loads, s, a, append(slices.Clip(m.options), safetensors.WithNames(names...))...)
}

// handOver makes blocks of the tensors, or frees them all.
func handOver(tensors safetensors.Tensors, p *engine.Pool, chosen []safetensors.Info, ptrs []C.uintptr_t) error {
	for i, t := range chosen {
		addr, err := p.Own(core.Handle(tensors[t.Name].Buffer()).Buffer())
		if err != nil {
			for _, ptr := range ptrs[:i] {
				err = errors.Join(err, table.Free(uintptr(ptr)))
			}
			clear(ptrs)
			return errors.Join(err, tensors.Free())
		}
		delete(tensors, t.Name)
		ptrs[i] = C.uintptr_t(addr)
	}
	return nil
}

//export gpumem_go_model_load_into
func gpumem_go_model_load_into(handle C.gpumem_model, on C.gpumem_device, stream C.uintptr_t, indexes *C.const_size, count C.size_t, into *C.uintptr_t) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		d, err := devices.get(on)
		if err != nil {
			return err
		}
		chosen, ptrs, err := m.choose(indexes, count, into)
		if err != nil {
			return err
		}
		wrapped := safetensors.Tensors{}
		defer wrapped.Free()
		for i, t := range chosen {
			if t.Size == 0 {
				continue
			}
			if err := table.CheckRange(pools.all, uintptr(ptrs[i]), t.Size, false); err != nil {
				return fmt.Errorf("the memory for tensor %.100q: %w", t.Name, err)
			}
			if wrapped[t.Name], err = wrap(d.public, uintptr(ptrs[i]), t); err != nil {
				return invalid("the memory for tensor %.100q: %w", t.Name, err)
			}
		}
		// Adopting the caller's stream for the load would give it the blocks that other threads allocate on that handle meanwhile.
		if err := d.Sync(uintptr(stream)); err != nil {
			return fmt.Errorf("load after stream %#x: %w", stream, err)
		}
		s, err := d.public.NewStream()
		if err != nil {
			return err
		}
		defer s.Close()
		return m.LoadInto(m.loads, s, wrapped, m.options...)
	})
}

func wrap(dev *gpumem.Device, ptr uintptr, t safetensors.Info) (gpumem.Tensor, error) {
	b, err := dev.Wrap(ptr, t.Size)
	if err != nil {
		return gpumem.Tensor{}, err
	}
	tensor, err := gpumem.AsTensor(b, t.DType, t.Shape...)
	if err != nil {
		return gpumem.Tensor{}, errors.Join(err, b.Free())
	}
	return tensor, nil
}
