// Package group makes the processes of a job, or goroutines of one process, into ranks that can find each other,
// exchange small values and fail together. Packages multicast, userbuf and nccl move tensors between its ranks.
//
// [Join] works under gpumem run, torchrun, mpirun and srun, and makes a lone process a group of one. [Run] starts
// ranks as goroutines.
//
// # Collective calls
//
// Every method that takes a context is collective: all ranks of the group must call it, in the same order. Calls
// from several goroutines run one at a time, in no set order, so give each goroutine a [Group.Split] of its own.
//
// # Failure
//
// A job fails when a rank dies, stays stopped, calls [Group.Fail], gives up a collective call because its context has
// ended, or makes a different call from the others. Every call on every group of the job then returns [ErrFailed], on
// every rank. An error that goes through [Group.Agree] is not such a failure.
//
// # Ending
//
// Close pools, multicast memory and communicators first, then the device, and the group last. Closing a pool or
// multicast memory is collective, so do that when the work has succeeded, and defer only the device's Close, which
// releases whatever is left. A rank that leaves with an error calls [Group.Fail], as [Run] does for it: otherwise the
// others may wait for it until their contexts end.
package group
