// Package model tests allocators through the public API, on the device that $GPUMEM_DEVICE names. It has only
// tests.
package model
