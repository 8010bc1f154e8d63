// Package ffi loads C libraries and calls them, without cgo and without garbage.
package ffi

import (
	"bytes"
	"errors"
	"sync"
	"unsafe"
)

// ErrNotFound means that a library is not installed, as opposed to one that cannot be loaded.
var ErrNotFound = errors.New("library not found")

// Library is a loaded C library. It is never unloaded, because its threads may outlive any user.
type Library struct {
	handle uintptr
}

// Frame holds the arguments of calls, and the memory that their pointer arguments refer to. That memory cannot be
// a local variable: a goroutine's stack may move after its address has become an integer.
//
// One goroutine at a time may use a Frame. C must not keep a pointer into it after a call.
type Frame struct {
	args    [16]uintptr
	used    uintptr // words of scratch
	scratch [128]uint64
}

var frames = sync.Pool{New: func() any { return new(Frame) }}

// NewFrame returns an empty frame.
func NewFrame() *Frame { return frames.Get().(*Frame) }

// Release recycles the frame and everything that New took from it.
func (f *Frame) Release() {
	f.used = 0
	frames.Put(f)
}

// Call calls a C function of up to 16 integer or pointer arguments. A result narrower than a pointer has
// arbitrary upper bits.
func (f *Frame) Call(fn uintptr, args ...uintptr) uintptr {
	// Passing args on would move it to the heap.
	held := f.args[:len(args)]
	copy(held, args)
	return call(fn, held)
}

// New returns a zero T inside the frame, which has room for 1 KiB. T must hold no Go pointers.
func New[T any](f *Frame) *T {
	var zero T
	words := f.take(unsafe.Sizeof(zero))
	return (*T)(unsafe.Pointer(&words[0]))
}

// Put returns a copy of value inside the frame.
func Put[T any](f *Frame, value T) *T {
	p := New[T](f)
	*p = value
	return p
}

// CString returns a NUL-terminated copy of s inside the frame.
func (f *Frame) CString(s string) *byte {
	p := (*byte)(unsafe.Pointer(&f.take(uintptr(len(s)) + 1)[0]))
	copy(unsafe.Slice(p, len(s)), s)
	return p
}

func (f *Frame) take(size uintptr) []uint64 {
	words := f.scratch[f.used : f.used+(size+7)/8]
	f.used += uintptr(len(words))
	clear(words)
	return words
}

// Addr turns nil, or a pointer into the frame, into an argument. Any other pointer is a bug that would corrupt
// memory once in a long while, so it panics every time.
func Addr[T any](f *Frame, p *T) uintptr {
	addr := uintptr(unsafe.Pointer(p))
	if p != nil && addr-uintptr(unsafe.Pointer(&f.scratch)) >= f.used*8 {
		panic("ffi: pointer argument outside its frame")
	}
	return addr
}

// GoString copies the text before the first NUL.
func GoString(buffer []byte) string {
	text, _, _ := bytes.Cut(buffer, []byte{0})
	return string(text)
}
