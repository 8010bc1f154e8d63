package main

import (
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/safetensors"
)

func python(t *testing.T, args ...string) string {
	t.Helper()
	got := testdev.Run(t, testdev.Python(t, "jax", "numpy", "safetensors"), args...)
	if got.ExitCode != 0 {
		t.Fatalf("python3 %s: %+v", args[0], got)
	}
	return got.Stdout
}

func writeReference(t *testing.T) (folder string) {
	folder = t.TempDir()
	python(t, "reference.py", folder)
	return folder
}

// findPlugin prefers $PJRT_PLUGIN to JAX's plug-in for CUDA. JAX has none for the CPU.
func findPlugin(t *testing.T) string {
	if path := os.Getenv("PJRT_PLUGIN"); path != "" {
		return path
	}
	if testdev.Open(t).Info().Backend == "host" {
		t.Skip("set $PJRT_PLUGIN to a plug-in for the CPU, or run on a GPU")
	}
	for packages := range strings.Lines(python(t, "-c", `import sys; print("\n".join(sys.path))`)) {
		packages = strings.TrimSpace(packages)
		if found, _ := filepath.Glob(filepath.Join(packages, "jax_plugins/xla_cuda*/xla_cuda_plugin.so")); len(found) > 0 {
			// JAX loads these before its plug-in, which may not find them by itself.
			libraries, _ := filepath.Glob(filepath.Join(packages, "nvidia/*/lib"))
			libraries = append(libraries, filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))...)
			t.Setenv("LD_LIBRARY_PATH", strings.Join(libraries, ":"))
			return found[0]
		}
	}
	t.Fatal("Python has no jax_plugins/xla_cuda*/xla_cuda_plugin.so; install JAX for CUDA, or set $PJRT_PLUGIN")
	return ""
}

func TestProgramMatchesJAX(t *testing.T) {
	plugin := findPlugin(t)
	// Only the test's own timeout bounds this, since XLA tunes its kernels while it compiles for a GPU.
	cmd := exec.CommandContext(t.Context(), testdev.Program(t, "examples/xla"), "-plugin", plugin, writeReference(t))
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil || !strings.Contains(string(output), "match JAX's") {
		t.Errorf("with the plug-in %s: %v", plugin, err)
	}
	t.Logf("%s", output)
}

// This needs no plug-in, since JAX compiles the text.
func TestStableHLOMatchesJAX(t *testing.T) {
	folder := writeReference(t)
	s := testdev.NewStream(t, testdev.Open(t))
	tensors, err := load(t.Context(), s, filepath.Join(folder, "model.safetensors"), filepath.Join(folder, "sample.safetensors"))
	if err != nil {
		t.Fatal(err)
	}
	defer tensors.Free()
	want := make([]float32, tensors["logits"].Len())
	if err := gpumem.Download(t.Context(), s, want, tensors["logits"]); err != nil {
		t.Fatal(err)
	}
	model, err := buildTransformer(tensors)
	if err != nil {
		t.Fatal(err)
	}
	// The CPU gives the same result at any precision, so only the text can show it.
	text := string(model.stableHLO)
	if products, exact := strings.Count(text, "dot_general"), strings.Count(text, "precision HIGHEST"); exact != 2*products {
		t.Errorf("%d factors of %d products have the highest precision", exact, products)
	}
	path := filepath.Join(folder, "transformer.mlir")
	if err := os.WriteFile(path, model.stableHLO, 0o600); err != nil {
		t.Fatal(err)
	}
	runOn := func(inputs string) (got []float32) {
		output := python(t, append([]string{"testdata/run_stablehlo.py", path, folder}, strings.Fields(inputs)...)...)
		if err := json.Unmarshal([]byte(output), &got); err != nil {
			t.Fatal(err)
		}
		return got
	}

	inputs := strings.Join(model.inputs, " ")
	worst, err := compare(runOn(inputs), want)
	if err != nil {
		t.Error(err)
	}
	t.Logf("the largest difference is %.2g", worst)
	if _, err := compare(runOn(strings.Replace(inputs, "layers.1.key", "layers.0.key", 1)), want); err == nil {
		t.Error("the logits match even with one wrong weight")
	}
}

func TestCompareRefuses(t *testing.T) {
	for name, got := range map[string][]float32{
		"too low": {1 - 2*tolerance, 2},
		"NaN":     {float32(math.NaN()), 2},
		"too few": {1},
	} {
		if _, err := compare(got, []float32{1, 2}); err == nil {
			t.Errorf("%s: %v passed for [1 2]", name, got)
		}
	}
}

func TestMissingTensorIsNamed(t *testing.T) {
	embedding, err := testdev.NewStream(t, testdev.Open(t)).NewTensor(dtype.Float32, 4, 8)
	if err != nil {
		t.Fatal(err)
	}
	defer embedding.Free()
	if _, err := buildTransformer(safetensors.Tensors{"embedding": embedding}); err == nil || !strings.Contains(err.Error(), "named tokens") {
		t.Errorf("got %v", err)
	}
}
