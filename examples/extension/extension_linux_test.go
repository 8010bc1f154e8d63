package main

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestTradesWithPyTorch(t *testing.T) {
	python := testdev.Python(t, "torch")
	device := testdev.Open(t).Info().Name
	if device == "host" {
		device = "cpu"
	}
	steps := fmt.Sprintf(`
  from Go on %s: [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]], which holds 24 bytes
  dropped on another thread: Go holds 0 bytes
  to Go: two rows add up to 18.0, and leave [1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 7.0, 8.0]
  transposed: dlpack: import: the tensor is not contiguous: shape [2 4] has strides [1 2]
`, device)
	want := "legacy" + steps + "versioned" + steps
	if got := testdev.Run(t, python, "trade.py", testdev.SharedLibrary(t, "examples/extension")); got.ExitCode != 0 || got.Stdout != want {
		t.Errorf("exit status %d with\n%s%s\nwant\n%s", got.ExitCode, got.Stdout, got.Stderr, want)
	}
}
