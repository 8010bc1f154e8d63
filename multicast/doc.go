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
// on a stream, and all ranks must queue the same ones on a Memory, in the same order. They run in that order, even on
// different streams. Signals, barriers and collectives can all be captured, and a launch of the graph counts as those calls.
//
// Where the ranks' kernels can run at the same time, a collective is one kernel with both its barriers inside. Elsewhere
// stream memory operations come before and after the kernel. [Info.Barrier] says which.
//
// Queueing does not wait for other processes. Goroutines that are ranks on GPUs do wait for each other: a call, or a launch
// of a graph, returns once the others in its process have queued what it waits for.
//
// # Failure
//
// When the group fails, every stream that has used the Memory or a view of it is marked failed, and only then are its
// waits released and its kernels told to stop spinning. From then on Sync and Download on those streams report the group's error.
//
// On one node the CPU releases the waits after 0.1 s, once the other ranks confirm that they have marked their
// streams, and at most 2 s later. Across nodes, streams of the highest priority release them after 0.1 s and two
// heartbeats.
package multicast
