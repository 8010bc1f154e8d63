// Libgpumem is gpumem as a C library, for programs and engines that are not written in Go. gpumem.h is its manual.
//
//	go build -buildmode=c-shared -o libgpumem.so ./cmd/libgpumem
//
// That also writes a libgpumem.h, which lists internal functions and can be deleted. The library needs Linux and cgo.
package main

func main() {}
