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
	"slices"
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

// maxStructSize tells a struct_size that was never set from that of any later version.
const maxStructSize = 4096

// structSize is that of the caller's version of a struct.
func structSize[T any](name string, theirs *T) (int, error) {
	if err := required(name, theirs); err != nil {
		return 0, err
	}
	size := *(*C.size_t)(unsafe.Pointer(theirs))
	if size <= C.sizeof_size_t || size > maxStructSize || size%C.sizeof_size_t != 0 {
		return 0, invalid("%s->struct_size is %d; set it to the struct's size", name, size)
	}
	return int(size), nil
}

// fieldsOf is the bytes of a struct that follow its struct_size.
func fieldsOf[T any](first *T, size int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(first)), size)[C.sizeof_size_t:]
}

// writeSized fills in the fields that both the caller's version of a struct and ours have.
func writeSized[T any](name string, out *T, value T) error {
	size, err := structSize(name, out)
	if err == nil {
		copy(fieldsOf(out, size), fieldsOf(&value, int(unsafe.Sizeof(value))))
	}
	return err
}

// readSized gives 0 for the fields that the caller's version lacks.
func readSized[T any](name string, in *T) (value T, err error) {
	size, err := structSize(name, in)
	if err != nil {
		return value, err
	}
	return readFields(name, in, size)
}

func readFields[T any](name string, in *T, size int) (value T, err error) {
	theirs := fieldsOf(in, size)
	newer := theirs[copy(fieldsOf(&value, int(unsafe.Sizeof(value))), theirs):]
	if slices.ContainsFunc(newer, func(b byte) bool { return b != 0 }) {
		err = fmt.Errorf("%w: %s sets a field that is newer than this library", errors.ErrUnsupported, name)
	}
	return value, err
}

// readConfig gives all zeros for NULL.
func readConfig[T any](in *T) (config T, err error) {
	if in == nil {
		return config, nil
	}
	return readSized("config", in)
}
