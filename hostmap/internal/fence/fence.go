// Package fence orders the CPU's accesses to a device's memory.
package fence

// Full completes this processor's earlier loads and stores, write-combined ones included, before any later one.
//
// A goroutine may have made its stores on another processor. On amd64 the scheduler's locked instructions have
// drained that one's write-combining buffers.
func Full() { full() }
