package python_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestLibrary(t *testing.T) {
	parallelOnHost(t)
	readSources()
	for _, folder := range []string{"../cmd/libgpumem", "../internal/engine", "../safetensors/testdata", "../docs"} {
		_, _ = os.ReadDir(folder) // for the test cache too; the manual's recipe for transformers is run
	}
	testdev.Python(t, "pytest", "numpy")
	device := testdev.Open(t).Info().Name
	common := []string{library(t), "GPUMEM_TEST_DEVICE=" + device}
	run := func(t *testing.T, modules, env []string, files ...string) {
		parallelOnHost(t)
		for i, file := range files {
			files[i] = "tests/library/test_" + file + ".py"
		}
		pytest(t, testdev.Python(t, modules...), slices.Concat(common, env), files...)
	}
	runCuPy := func(t *testing.T, modules []string, files ...string) {
		if device == "host" {
			t.Skip("CuPy needs a GPU")
		}
		run(t, modules, nil, files...)
	}

	t.Run("Load", func(t *testing.T) { run(t, nil, nil, "abi", "load", "sources") })
	t.Run("LoadFile", func(t *testing.T) { run(t, []string{"torch", "safetensors"}, nil, "load_file", "convert") })
	t.Run("Transformers", func(t *testing.T) {
		run(t, []string{"torch", "safetensors", "transformers", "accelerate"}, []string{"HF_HUB_OFFLINE=1"}, "transformers")
	})
	t.Run("CuPy", func(t *testing.T) { runCuPy(t, []string{"cupy"}, "cupy_pool", "cupy_arrays") })
	t.Run("CuPyWithPyTorch", func(t *testing.T) { runCuPy(t, []string{"cupy", "torch"}, "cupy_with_torch") })

	// Neither the stand-in nor the mock of CuPy computes anything. They check the order of calls where there is no GPU.
	t.Run("OnTheStandIn", func(t *testing.T) {
		if device != "host" {
			t.Skip("the other parts have the real driver")
		}
		here := must.Get(filepath.Abs("."))
		path := "PYTHONPATH=" + here + "/src:" + here + "/tests:" + here + "/tests/library/mock"
		run(t, nil, append(standInEnv(t), "GPUMEM_TEST_DEVICE=cuda:0", path), "load", "cupy_pool")
	})
}
