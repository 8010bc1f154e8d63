//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"sync"
	"sync/atomic"
)

var lastHandle atomic.Uint64

// handles names the open objects of one type.
type handles[T any] struct {
	noun    string
	objects sync.Map                 // from a handle to its *named[T]
	numbers sync.Map                 // from an object to its handle
	last    atomic.Pointer[named[T]] // that was found; it spares each allocation a search
}

type named[T any] struct {
	handle C.uint64_t
	object *T
	closed atomic.Bool
}

func (h *handles[T]) add(object *T) C.uint64_t {
	handle := C.uint64_t(lastHandle.Add(1))
	h.numbers.Store(object, handle)
	h.objects.Store(handle, &named[T]{handle: handle, object: object})
	return handle
}

// find is nil for a handle that is not open.
func (h *handles[T]) find(handle C.uint64_t) *T {
	if last := h.last.Load(); last != nil && last.handle == handle && !last.closed.Load() {
		return last.object
	}
	found, open := h.objects.Load(handle)
	if !open {
		return nil
	}
	h.last.Store(found.(*named[T]))
	return found.(*named[T]).object
}

func (h *handles[T]) get(handle C.uint64_t) (*T, error) {
	if object := h.find(handle); object != nil {
		return object, nil
	}
	return nil, invalid("%d is not the handle of an open %s", handle, h.noun)
}

// of is 0 for nil, and for an object that has closed.
func (h *handles[T]) of(object *T) C.uint64_t {
	handle, _ := h.numbers.Load(object)
	number, _ := handle.(C.uint64_t)
	return number
}

func (h *handles[T]) remove(object *T) {
	handle, _ := h.numbers.LoadAndDelete(object)
	if found, open := h.objects.LoadAndDelete(handle); open {
		found.(*named[T]).closed.Store(true)
	}
}

func (h *handles[T]) all(yield func(*T) bool) {
	h.objects.Range(func(_, object any) bool { return yield(object.(*named[T]).object) })
}

// with is call for a function whose first argument is a handle.
func (h *handles[T]) with(handle C.uint64_t, body func(*T) error) C.gpumem_status {
	return call(func() error {
		object, err := h.get(handle)
		if err != nil {
			return err
		}
		return body(object)
	})
}
