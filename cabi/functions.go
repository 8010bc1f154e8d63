package cabi

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem/internal/sys/thread"
)

// Functions is an [Allocator] for C code. Each function takes Context first:
//
//	void  *Alloc(void *context, size_t size, size_t alignment, CUstream stream);
//	int    Free(void *context, void *ptr);
//	int    RecordStream(void *context, void *ptr, CUstream stream);
//	size_t LastError(void *context, char *text, size_t capacity);
//
// The first three do what the methods of those names do. When they fail, Alloc returns NULL and the others -1. LastError
// describes the calling thread's latest failure as snprintf would: it writes what fits, ends that with a NUL, and returns the
// full length, or 0 if there has been no failure.
type Functions struct {
	Context                              uintptr
	Alloc, Free, RecordStream, LastError uintptr

	_ struct{}
}

// A context is a number that is never used again, so that C code which outlives a Close gets an error.
var (
	contexts    sync.Map // to its *Allocator
	lastContext atomic.Uint64
)

// Functions needs Linux. The pointers stay valid as long as the process.
func (c *Allocator) Functions() (Functions, error) {
	if err := c.check(); err != nil {
		return Functions{}, err
	}
	functions, err := sharedFunctions()
	if err != nil {
		return Functions{}, fail(err)
	}
	functions.Context = c.context
	return functions, nil
}

// serve runs one call from C, and reports whether it succeeded. No panic gets past it. A callback stays on the
// thread that made it, so that is the C caller's.
func serve(context uintptr, call func(*Allocator) error) (ok bool) {
	found, open := contexts.Load(context)
	if !open {
		return false
	}
	c := found.(*Allocator)
	defer func() {
		if cause := recover(); cause != nil {
			c.failures.note(thread.ID(), fmt.Errorf("cabi: internal error: %v", cause))
		}
	}()
	err := call(c)
	if err != nil {
		c.failures.note(thread.ID(), err)
	}
	return err == nil
}

func status(ok bool) int32 {
	if ok {
		return 0
	}
	return -1
}

func cAlloc(context, size, alignment, stream uintptr) (ptr uintptr) {
	serve(context, func(c *Allocator) (err error) {
		ptr, err = c.Alloc(stream, saturate(size), saturate(alignment))
		return err
	})
	return ptr
}

// saturate keeps a huge size_t from reading as a negative size.
func saturate(size uintptr) int { return int(min(size, ^uintptr(0)>>1)) }

func cFree(context, ptr uintptr) int32 {
	return status(serve(context, func(c *Allocator) error { return c.Free(ptr) }))
}

func cRecordStream(context, ptr, stream uintptr) int32 {
	return status(serve(context, func(c *Allocator) error { return c.RecordStream(ptr, stream) }))
}

var errNoContext = errors.New("cabi: the context is not that of an open allocator")

func cLastError(context uintptr, text *byte, capacity uintptr) uintptr {
	err := errNoContext
	if found, open := contexts.Load(context); open {
		err = found.(*Allocator).failures.of(thread.ID())
	}
	message := ""
	if err != nil {
		message = err.Error()
	}
	if text != nil && capacity > 0 {
		room := unsafe.Slice(text, min(capacity, uintptr(len(message))+1))
		room[copy(room[:len(room)-1], message)] = 0
	}
	return uintptr(len(message))
}
