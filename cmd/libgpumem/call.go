//go:build linux && cgo

package main

// #cgo CFLAGS: -Wall -Wextra -Wno-unused-parameter
// #include "internal.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/engine"
)

// call runs the body of an exported function, after the frees that C has queued. No panic gets past it.
func call(body func() error) (status C.gpumem_status) {
	defer func() {
		if cause := recover(); cause != nil {
			status = report(fmt.Errorf("internal error: %v", cause))
		}
	}()
	completeFrees()
	if err := body(); err != nil {
		return report(err)
	}
	return C.GPUMEM_OK
}

var statuses = []struct {
	cause  error
	status C.gpumem_status
}{
	{group.ErrFailed, C.GPUMEM_GROUP_FAILED}, // first, since it wraps its cause
	{gpumem.ErrDeviceLost, C.GPUMEM_DEVICE_LOST},
	{gpumem.ErrOutOfMemory, C.GPUMEM_OUT_OF_MEMORY},
	{engine.ErrUnknownAddress, C.GPUMEM_UNKNOWN_ADDRESS},
	{engine.ErrInvalid, C.GPUMEM_INVALID},
	{gpumem.ErrClosed, C.GPUMEM_INVALID},
	{gpumem.ErrAsleep, C.GPUMEM_ASLEEP},
	{gpumem.ErrBusy, C.GPUMEM_BUSY},
	{gpumem.ErrCapturing, C.GPUMEM_BUSY},
	{errors.ErrUnsupported, C.GPUMEM_UNSUPPORTED},
	{os.ErrNotExist, C.GPUMEM_NOT_FOUND},
}

// report makes err the calling thread's last error.
func report(err error) C.gpumem_status {
	C.set_last_error(C.CString("gpumem: " + strings.TrimPrefix(err.Error(), "gpumem: ")))
	for _, s := range statuses {
		if errors.Is(err, s.cause) {
			return s.status
		}
	}
	return C.GPUMEM_ERROR
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", engine.ErrInvalid, fmt.Errorf(format, args...))
}

func required[T any](name string, p *T) error {
	if p == nil {
		return invalid("%s is NULL", name)
	}
	return nil
}

func checkFlags(flags, known C.uint32_t) error {
	if flags&^known != 0 {
		return invalid("this version of the library does not know the flags %#x", flags&^known)
	}
	return nil
}

// sizeOf keeps a huge size_t from reading as a negative size.
func sizeOf(size C.size_t) int { return int(min(size, math.MaxInt)) }

func textOf(text *C.const_char) string { return C.GoString(text) }

// sliceOf is a C array, which may be NULL if it is empty.
func sliceOf[T any](name string, first *T, count C.size_t) ([]T, error) {
	if count == 0 {
		return nil, nil
	}
	if count > math.MaxInt32 {
		return nil, invalid("%s cannot have %d elements", name, count)
	}
	if err := required(name, first); err != nil {
		return nil, err
	}
	return unsafe.Slice(first, count), nil
}

// sharedBytes is the part of a struct, after its struct_size, that both the caller's version and ours have.
func sharedBytes[T any](name string, theirs, ours *T) (their, our []byte, err error) {
	if err := required(name, theirs); err != nil {
		return nil, nil, err
	}
	const header = C.sizeof_size_t
	size := uintptr(*(*C.size_t)(unsafe.Pointer(theirs)))
	if size <= header {
		return nil, nil, invalid("%s->struct_size is %d; set it to the struct's size", name, size)
	}
	size = min(size, unsafe.Sizeof(*ours))
	bytesOf := func(p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), size)[header:] }
	return bytesOf(theirs), bytesOf(ours), nil
}

// writeSized fills in a struct that starts with struct_size.
func writeSized[T any](name string, out *T, value T) error {
	their, our, err := sharedBytes(name, out, &value)
	copy(their, our)
	return err
}

// readSized reads one. Fields that the caller's version lacks are 0.
func readSized[T any](name string, in *T) (value T, err error) {
	their, our, err := sharedBytes(name, in, &value)
	copy(our, their)
	return value, err
}
