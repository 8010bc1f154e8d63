package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// The stand-ins of testdata/cpu join no budget, so this shows only that the workers and their driver agree.
func TestTheBudgetsWorkersRunOnTheCPU(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("here the section itself can run")
	}
	python := testdev.Python(t, "torch", "safetensors", "numpy")
	t.Setenv("PYTHONPATH", must.Get(filepath.Abs("testdata/cpu")))
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	var out strings.Builder
	b := &bench{options: must.Get(parseOptions([]string{"--scale=0.0005", "--runs=1", "--python", python})), dev: testdev.Open(t), torchDevice: "cpu"}
	b.report = newReport(&out, "")
	must.Pass(t, b.addTorchMembers())
	if err := b.report.finish(); err != nil || len(b.report.Rows) != 4 || !strings.Contains(out.String(), "with a fixed half PyTorch runs out") {
		t.Errorf("got %v and:\n%s", err, &out)
	}
}
