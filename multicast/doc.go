// Package multicast is memory that the ranks of a group allocate together. Each rank has a block of the same size,
// and can reach every other rank's. Streams signal, wait, broadcast, gather and sum through it.
// It needs Linux.
//
// Collectives take one of two paths, which the ranks choose together: an NVSwitch's multicast object, or kernels over
// the peers' addresses. [Memory.Info] says which, and why. The switch path, fabric handles and blocks on more than
// one GPU have not yet run on real hardware; each proves itself at set-up with a write and a read-back.
//
// # Order
//
// [Alloc], [Memory.Resize] and [Memory.Close] are collective calls of the group. Barriers and collectives are queued
// on a stream, and all ranks must queue the same ones on a Memory, in the same order. They cannot go into a graph.
//
// Each collective is at most one kernel on each rank, between two barriers. No kernel spins: streams wait by stream
// memory operations, or on the CPU where the GPU cannot reach shared host memory (see [Info.Signals]).
//
// Queueing does not wait for other processes. Goroutines that are ranks on GPUs do wait for each other: a call returns
// once the others in its process have queued the signals that it needs.
//
// # Failure
//
// When the group fails, every stream that has used the Memory or a view of it is marked failed, and only then are its
// waits released. From then on Sync and Download on those streams report the group's error.
//
// On one node the CPU releases the waits after 0.1 s, once the other ranks confirm that they have marked their
// streams, and at most 2 s later. Across nodes, streams of the highest priority release them after 0.1 s and two
// heartbeats.
package multicast
