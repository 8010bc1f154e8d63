// Package dlpack hands tensors to other frameworks in this process, and takes theirs, without copying.
//
// Both sides exchange the address of a C struct, which carries a deleter. Whoever receives the struct calls the
// deleter once, when it has finished with the tensor. [Versioned] is the struct of DLPack 1.x, and [Legacy] that of
// 0.x. The package needs Linux, and no cgo.
package dlpack

import (
	"structs"
	"unsafe"
)

// The version of DLPack that exports declare.
const (
	majorVersion = 1
	minorVersion = 3
)

// Versioned is the address of a DLManagedTensorVersioned: what a Python capsule named "dltensor_versioned" holds.
type Versioned uintptr

// Legacy is the address of a DLManagedTensor: what a Python capsule named "dltensor" holds.
type Legacy uintptr

// Delete calls the deleter, for a struct that no consumer took. Given 0 it does nothing.
func (m Versioned) Delete() {
	if m != 0 {
		callDeleter(at[cVersioned](uintptr(m)).deleter, uintptr(m))
	}
}

// Delete calls the deleter, for a struct that no consumer took. Given 0 it does nothing.
func (m Legacy) Delete() {
	if m != 0 {
		callDeleter(at[cLegacy](uintptr(m)).deleter, uintptr(m))
	}
}

const (
	flagReadOnly = 1 << 0
	flagPadded   = 1 << 2 // each element of a packed type has a byte to itself
)

type cDevice struct {
	_        structs.HostLayout
	kind, id int32
}

type cType struct {
	_          structs.HostLayout
	code, bits uint8
	lanes      uint16
}

type cTensor struct {
	_              structs.HostLayout
	data           uintptr
	device         cDevice
	ndim           int32
	dtype          cType
	shape, strides uintptr
	byteOffset     uint64
}

// cVersioned keeps the fields up to the deleter in their places in every major version.
type cVersioned struct {
	_            structs.HostLayout
	major, minor uint32
	context      uintptr
	deleter      uintptr
	flags        uint64
	tensor       cTensor
}

type cLegacy struct {
	_       structs.HostLayout
	tensor  cTensor
	context uintptr
	deleter uintptr
}

// at converts an address outside the Go heap to a pointer, in a form that go vet accepts.
func at[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
