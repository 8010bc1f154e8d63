package kernels

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"
)

// results is what a run left in memory, by name and then by rank.
type results map[string][][]byte

// onKernelAndTwin returns the results of run on the host device. If $GPUMEM_DEVICE names a GPU, those there must be the
// same. A run that asks for the collectives is made with each generation that the GPU can load.
func onKernelAndTwin(t *testing.T, run func(*fixture) results) results {
	t.Helper()
	twin, _ := hostDevice.run(t, Portable(), run)
	if gpuDevice == nil {
		return twin
	}
	for _, generation := range gpuDevice.generations() {
		kernel, usedGeneration := gpuDevice.run(t, generation, run)
		for _, name := range slices.Sorted(maps.Keys(twin)) {
			var differences []string
			for rank, want := range twin[name] {
				if d := difference(kernel[name][rank], want); d != "" {
					differences = append(differences, fmt.Sprintf("rank %d: %s", rank, d))
				}
			}
			if len(differences) > 0 {
				t.Errorf("%s from %s is not the twin's on %d of %d ranks; %s", name, generation.name(), len(differences), len(twin[name]), differences[0])
			}
		}
		if !usedGeneration {
			break
		}
	}
	return twin
}

func (c *Collectives) name() string { return c.spread.source.name }

func expect(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if d := difference(got, want); d != "" {
		t.Errorf("%s: %s", what, d)
	}
}

// difference shows the first few words that differ, and is empty if none does.
func difference(got, want []byte) string {
	if bytes.Equal(got, want) {
		return ""
	}
	const word, mostShown = 4, 4
	count, last, shown, text := 0, -word, 0, ""
	for i := range want {
		if got[i] == want[i] {
			continue
		}
		if start, end := i/word*word, min(i/word*word+word, len(want)); start > last && shown < mostShown {
			shown++
			text += fmt.Sprintf("; at %d got [% x], want [% x]", start, got[start:end], want[start:end])
		}
		count, last = count+1, i
	}
	return fmt.Sprintf("%d of %d bytes differ, the last at %d%s", count, len(want), last, text)
}
