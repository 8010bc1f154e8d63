//go:build !linux

package thread

// ID is 0, since everything that tells threads apart needs Linux.
func ID() int { return 0 }
