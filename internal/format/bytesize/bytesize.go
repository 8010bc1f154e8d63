// Package bytesize formats and rounds byte counts.
package bytesize

import (
	"fmt"
	"math"
)

// Binary units.
const (
	KiB = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// GPUPage is the smallest page that CUDA maps, and so the unit in which a pool's reserved memory grows.
const GPUPage = 2 * MiB

// Format spells n for people: "1023 B", "1.5 KiB", "-2.0 GiB".
func Format(n int) string {
	if -KiB < n && n < KiB {
		return fmt.Sprintf("%d B", n)
	}
	value, prefixes := float64(n)/KiB, "KMGTPE"
	// 1023.95 would print as 1024.0.
	for math.Abs(value) >= KiB-0.05 {
		value, prefixes = value/KiB, prefixes[1:]
	}
	return fmt.Sprintf("%.1f %ciB", value, prefixes[0])
}

// RoundUp returns the least multiple of unit that is not below n. The caller rules out overflow.
func RoundUp(n, unit int) int {
	return (n + unit - 1) / unit * unit
}
