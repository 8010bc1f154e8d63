//go:build !linux

package testkit

import "testing"

// LoopbackOnly is empty, since only Linux has network namespaces.
func LoopbackOnly(testing.TB) []string { return nil }
