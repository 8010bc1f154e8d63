//go:build !race

package spin

// release is a store with release order, which on amd64 any store has. It is in assembly so that the compiler moves
// nothing across it.
//
//go:noescape
func release(held *uint32)
