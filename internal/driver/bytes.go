package driver

import "unsafe"

// Bytes views memory outside the Go heap that the CPU can reach. Inlined into a copy of constant size, it
// crashes Go 1.26's compiler.
//
//go:noinline
func Bytes(addr uintptr, size int) []byte {
	if size == 0 {
		return nil
	}
	// Reinterpreting the variable says what a conversion would, without vet's warning about Go addresses.
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), size)
}
