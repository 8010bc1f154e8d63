package main

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestModelsTakeTurns(t *testing.T) {
	testdev.NeedLinux(t, "pools that sleep")
	want := testdev.Open(t).Info().Name + " ran 3 models of 8 MiB for 4 turns each with their weights intact; the peak was "
	got := testdev.Run(t, testdev.Program(t, "examples/turns"))
	var peak int
	if _, err := fmt.Sscanf(got.Stdout, want+"%d of 12 MiB\n", &peak); err != nil || got.ExitCode != 0 || peak < 8 || peak > 12 {
		t.Errorf("got %+v", got)
	}
}
