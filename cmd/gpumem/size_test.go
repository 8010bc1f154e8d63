package main

import (
	"math"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "010": 10, "4096": 4096, "12 B": 12, "12 bytes": 12, "9223372036854775807": math.MaxInt,
		"8GiB": 8 * bytesize.GiB, " 8 gib ": 8 * bytesize.GiB, "8\u00a0GiB": 8 * bytesize.GiB, "8Gi": 8 * bytesize.GiB, "8G": 8 * bytesize.GiB, "8GB": 8e9, "010k": 10 * bytesize.KiB,
		"1.5MiB": 1536 * bytesize.KiB, ".5TiB": 512 * bytesize.GiB, "0.1KiB": 103, "1.1kB": 1100, "7EiB": 7 << 60,
	} {
		if got, err := parseSize(text); got != want || err != nil {
			t.Errorf("parseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a size", "GiB": "not a size", "8 gigs": "not a size", "1,5GiB": "not a size", "1e9": "not a size", "8iB": "not a size",
		"-1": "negative", "1.024": "whole number", "8EiB": "too large", "9223372036854775808": "too large",
	} {
		if got, err := parseSize(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("parseSize(%q) = %d, %v; want %q", text, got, err, want)
		}
	}
}
