// Package engine serves libraries that know memory only by its address and streams only by their handles. Package cabi
// and libgpumem are its two faces.
//
//   - A [Table] finds the block behind an address, for any number of devices.
//   - A [Device] finds the stream behind a handle.
//   - A [Pool] allocates blocks from one allocator.
//   - A [GraphPool] has the memory of graphs that an engine captures and launches out of our sight.
//
// # Streams
//
// A handle is one of three things. It may be that of a stream which the program has open, and is then that stream. The
// engine may have adopted it, and so promised that it stays valid; the default stream counts as adopted. Any other is a
// loan: the engine may destroy it at any time, so it is named to the driver only inside a call that was given it.
// Memory that is freed on a loan serves that stream at once, and others only after a wait for the whole device.
//
// # Locks
//
// GraphPool.mu, then Device.mu, then those of package core. Nothing is taken under Table.mu or GraphPool.freeing.
package engine
