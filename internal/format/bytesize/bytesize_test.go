package bytesize

import (
	"math"
	"strings"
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

func TestParse(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "010": 10, "4096": 4096, "12 B": 12, "12 bytes": 12, "9223372036854775807": math.MaxInt,
		"8GiB": 8 * GiB, " 8 gib ": 8 * GiB, "8\u00a0GiB": 8 * GiB, "8Gi": 8 * GiB, "8G": 8 * GiB, "8GB": 8e9, "010k": 10 * KiB,
		"1.5MiB": 1536 * KiB, ".5TiB": 512 * GiB, "0.1KiB": 103, "1.1kB": 1100, "7EiB": 7 << 60,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a size", "GiB": "not a size", "8 gigs": "not a size", "1,5GiB": "not a size", "1e9": "not a size", "8iB": "not a size",
		"-1": "negative", "1.024": "whole number", "8EiB": "too large", "9223372036854775808": "too large",
	} {
		if got, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q) = %d, %v; want %q", text, got, err, want)
		}
	}
}
