package gpumem_test

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestQuickstart(t *testing.T) {
	program, name := testdev.Program(t, "examples/quickstart"), testdev.Open(t).Info().Name

	got := testdev.Run(t, program)
	want := "Tensor(float32 (2, 3), gpu on " + name + ")\n[[  1,   2,   3],\n [0.5, 0.5, 0.5]]\n" + name + " in use / reserved: gpu 24 B / "
	if got.ExitCode != 0 || got.Stderr != "" || !strings.HasPrefix(got.Stdout, want) {
		t.Errorf("got %+v, want output that begins\n%s", got, want)
	}

	t.Setenv("GPUMEM_DEVICE", "abacus")
	if got = testdev.Run(t, program); got.ExitCode != 1 || !strings.Contains(got.Stderr, `GPUMEM_DEVICE="abacus"`) {
		t.Errorf("with a device that does not exist, got %+v", got)
	}
}
