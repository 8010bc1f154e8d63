// Package userbuf is a pool of equal-sized buffers that the ranks of a group have registered with each other, over
// package multicast or NCCL windows. A rank computes straight into one, and the sum over the ranks needs no copy.
//
// # Order
//
// All ranks must acquire, free and use a pool's buffers in the same order. An acquire takes the lowest slot whose
// buffer has been freed, so every rank gets the same slot for the same call, however far its streams have got.
// [Config.Checked] verifies that.
//
// # Graphs
//
// Acquires, frees and collectives can be captured. All ranks must capture the same ones, and close the graphs at the same
// point, since that gives their slots back.
//
// # Release
//
// A buffer's own Free releases it, and does not wait. The slot's next user is ordered after every stream that used
// it, and after the other ranks' collectives and [Pool.Peers] views.
//
// A Hold, a Retain, an export or a graph does not put the release off, since ranks could then choose different slots.
// It puts off the acquire that next comes to that slot, which waits for it to end.
//
// # Failure
//
// When the group fails, Sync and Download report the group's error on the streams that use the pool's buffers.
package userbuf
