package main

import (
	"errors"
	"log"
	"runtime"
	"structs"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
)

// ortAllocator is struct OrtAllocator.
type ortAllocator struct {
	_                 structs.HostLayout
	version           uint32
	alloc, free, info uintptr
	_                 [3]uintptr // Reserve, GetStats and AllocOnStream, which may be NULL
}

// allocator serves ONNX Runtime from a pool.
//
// The engine writes to what Alloc returns without a check for NULL. Its own allocators throw, which Go cannot. So a
// request that the pool refuses is served from an overdraft, the run is stopped before its next node, and the refusal
// becomes the run's error.
type allocator struct {
	forC            *ortAllocator
	pinner          runtime.Pinner // ONNX Runtime keeps the address of forC
	pool, overdraft *cabi.Allocator
	unlimited       *gpumem.Allocator // behind overdraft
	stream          uintptr

	mu      sync.Mutex // the engine's threads allocate too
	stop    func()
	failure error
}

// newAllocator puts all memory on s, which is right as long as that is the engine's only stream.
func newAllocator(s *gpumem.Stream, pool *gpumem.Allocator, memoryInfo uintptr) (_ *allocator, err error) {
	a := &allocator{stream: s.Handle()}
	if a.unlimited, err = s.Device().NewAllocator(gpumem.AllocatorConfig{Name: "onnx overdraft", Kind: pool.Stats().Kind}); err != nil {
		return nil, err
	}
	if a.pool, err = cabi.New(pool); err == nil {
		a.overdraft, err = cabi.New(a.unlimited)
	}
	if err != nil {
		return nil, errors.Join(err, a.close())
	}
	a.forC = &ortAllocator{
		version: apiVersion,
		alloc:   callback(func(_ uintptr, size int) uintptr { return a.alloc(size) }),
		free:    callback(func(_, ptr uintptr) { a.free(ptr) }),
		info:    callback(func(uintptr) uintptr { return memoryInfo }),
	}
	a.pinner.Pin(a.forC)
	return a, nil
}

func (a *allocator) alloc(size int) uintptr {
	ptr, refusal := a.pool.Alloc(a.stream, size, 0)
	if refusal == nil {
		return ptr
	}
	a.fail(refusal)
	ptr, err := a.overdraft.Alloc(a.stream, size, 0)
	if err != nil {
		log.Fatalf("ONNX Runtime cannot go on without memory: %v", err)
	}
	return ptr
}

func (a *allocator) free(ptr uintptr) {
	err := a.pool.Free(ptr)
	if errors.Is(err, cabi.ErrUnknownAddress) {
		err = a.overdraft.Free(ptr)
	}
	if err != nil {
		a.fail(err)
	}
}

func (a *allocator) fail(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.failure == nil {
		a.failure = err
	}
	if a.stop != nil {
		a.stop()
	}
}

// watch makes a call of the engine's, and prefers the allocator's first failure to its error. A failure calls stop,
// unless that is nil.
func (a *allocator) watch(call func() error, stop func()) error {
	a.mu.Lock()
	a.stop = stop
	a.mu.Unlock()
	err := call()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.failure != nil {
		err = a.failure
	}
	a.stop, a.failure = nil, nil
	return err
}

// close reports what the engine has not freed.
func (a *allocator) close() error {
	a.pinner.Unpin()
	return errors.Join(a.failure, a.pool.Close(), a.overdraft.Close(), a.unlimited.Close())
}
