package testdev

import (
	"runtime"
	"testing"
)

// NeedLinux skips the test on other systems, which lack what it names.
func NeedLinux(tb testing.TB, what string) {
	tb.Helper()
	if runtime.GOOS != "linux" {
		tb.Skipf("only Linux has %s", what)
	}
}
