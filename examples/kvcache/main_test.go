package main

import (
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestCacheSpillsRestoresAndForks(t *testing.T) {
	const want = `prefilled blocks [0 1 2]
spilled them for a request in [3 4 5 6 7 0 1]
restored them to [2 3 4] and forked them to [5 6 7] with every layer intact
`
	if got := testdev.Run(t, testdev.Program(t, "examples/kvcache")); got.Stdout != want || got.ExitCode != 0 {
		t.Errorf("got %+v", got)
	}
}
