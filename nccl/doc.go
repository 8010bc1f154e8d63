// Package nccl runs NCCL's collectives on gpumem's tensors and streams. It loads libnccl.so.2, 2.19 or newer, at
// run time. It has run between processes that share one GPU, and not yet between several GPUs or machines.
//
// # Contexts and failure
//
// A call returns once its work is queued, which the first time means waiting to connect to the peers. Its context
// covers the work until that has finished on the device: if the context ends first, or the group's timeout passes,
// the communicator is aborted. So cancel the context after the stream's Sync, not before.
//
// An abort, or any error inside NCCL, fails the group; and a failure of the group aborts its communicators. Streams
// that had unfinished work then run on, and every later Sync and Download on them reports group.ErrFailed. Bad
// arguments only fail the call, and queue nothing.
//
// # Graphs
//
// A graph can capture the calls. Its launches are watched like them, but have no context, and are refused after an abort.
package nccl
