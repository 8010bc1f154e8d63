// Package testkit has what tests of any layer need, and so imports none of them.
package testkit

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"
)

// patience is far more than anything awaited takes, even on a busy machine.
const patience = 30 * time.Second

// Eventually polls until holds is true, and fails the test if that takes too long. what completes "waiting until".
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for start := time.Now(); !holds(); time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > patience {
			tb.Fatalf("timed out waiting until %s", what)
		}
	}
}

// Noise is random bytes, the same for a seed in every process.
func Noise(size, seed int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], uint64(seed))
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // It never fails.
	return data
}

// Descriptors counts those that the process has open. It needs Linux.
func Descriptors(tb testing.TB) int {
	tb.Helper()
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		tb.Fatal(err)
	}
	return len(open)
}

// Compare returns an error that says where got first differs from want, if it does.
func Compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	return fmt.Errorf("wrong from byte %d of %d: got %x, want %x", i, len(want), got[i:min(i+8, len(got))], want[i:min(i+8, len(want))])
}

// SkipUnlessRequired ends a test that lacks something. It fails instead if the variable is set, as it is in CI.
func SkipUnlessRequired(tb testing.TB, variable, format string, args ...any) {
	tb.Helper()
	if os.Getenv(variable) != "" {
		tb.Fatalf(format, args...)
	}
	tb.Skipf(format, args...)
}
