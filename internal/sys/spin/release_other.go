//go:build !amd64 || race

package spin

import "sync/atomic"

// On arm64 this is a store with release order already, and the race detector must see it.
func release(held *uint32) { atomic.StoreUint32(held, 0) }
