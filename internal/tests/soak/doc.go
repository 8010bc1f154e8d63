// Package soak is a test that mixes every feature from 64 goroutines on one device, and compares all that it reads with
// plain Go slices.
//
//	go test ./internal/tests/soak -v -run 'Soak$' -timeout 0 -soak.duration 5m -soak.seed 7
//
// The seed sets each goroutine's choices, but not how they interleave, so a failure may take a few runs to come back.
// -soak.skip and -soak.only narrow it down.
//
// On a GPU many calls wait for the whole device, and streams share the hardware's queues. So a stall here ends by
// itself, and a signal is queued before its wait. Only the ranks' kernels wait for work that has yet to be queued.
package soak
