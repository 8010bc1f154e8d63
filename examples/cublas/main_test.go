package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// findLibrary looks in the toolkit and in Python's packages. Finding none leaves the search to the loader.
func findLibrary(t *testing.T) string {
	patterns := []string{os.Getenv("CUBLAS_LIBRARY"), "/usr/local/cuda/lib64/libcublas.so.1[23]"}
	paths, _ := exec.CommandContext(t.Context(), "python3", "-c", `import sys; print("\n".join(sys.path))`).Output()
	for dir := range strings.Lines(string(paths)) {
		patterns = append(patterns, filepath.Join(strings.TrimSpace(dir), "nvidia/*/lib/libcublas.so.1[23]"))
	}
	for _, pattern := range patterns {
		if found, _ := filepath.Glob(pattern); len(found) > 0 {
			return found[0]
		}
	}
	return ""
}

func TestProgram(t *testing.T) {
	program := testdev.Program(t, "examples/cublas")
	if testdev.Open(t).Info().Backend == "host" {
		if got := testdev.Run(t, program); got.ExitCode != 1 || !strings.Contains(got.Stderr, "needs an NVIDIA GPU") {
			t.Errorf("without a GPU: %+v", got)
		}
		return
	}
	library := findLibrary(t)
	t.Setenv("LD_LIBRARY_PATH", os.Getenv("LD_LIBRARY_PATH")+":"+filepath.Dir(library)) // for libcublasLt
	if got := testdev.Run(t, program, "-library", library); got.ExitCode != 0 || !strings.Contains(got.Stdout, "the product is right") {
		t.Errorf("with the library %q: %+v", library, got)
	}
}

// The stand-in driver's memory is the CPU's, and its work is done once it is queued.
func TestCallsOnStandIns(t *testing.T) {
	dev, err := testdev.OpenCore("cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	s := testdev.NewStream(t, (*gpumem.Device)(dev))
	if _, err := openCUBLAS(filepath.Join(t.TempDir(), "absent.so"), s); err == nil || !strings.Contains(err.Error(), "-library") {
		t.Errorf("a missing library gave %v", err)
	}
	blas, err := openCUBLAS(standin.Build(t, os.DirFS("testdata")), s)
	if err != nil {
		t.Fatal(err)
	}
	a, b := smallIntegers(m*k, 7), smallIntegers(k*n, 11)
	product, err := multiply(t.Context(), s, blas, a, b)
	if err != nil {
		t.Fatal(err)
	}
	if err := verify(product, a, b); err != nil {
		t.Error(err)
	}
	if product[n+1]++; verify(product, a, b) == nil {
		t.Error("a wrong product was accepted")
	}
	if err := blas.close(); err != nil {
		t.Error(err)
	}
}
