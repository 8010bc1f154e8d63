package bytesize

import (
	"math"
	"testing"
)

func TestFormat(t *testing.T) {
	for n, want := range map[int]string{
		0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", MiB - 1: "1.0 MiB", -2 * GiB: "-2.0 GiB",
		math.MaxInt: "8.0 EiB", math.MinInt: "-8.0 EiB",
	} {
		if got := Format(n); got != want {
			t.Errorf("Format(%d) = %q, want %q", n, got, want)
		}
	}
}

func TestRoundUp(t *testing.T) {
	for n, want := range map[int]int{0: 0, 1: 256, 256: 256, 257: 512} {
		if got := RoundUp(n, 256); got != want {
			t.Errorf("RoundUp(%d, 256) = %d, want %d", n, got, want)
		}
	}
}
