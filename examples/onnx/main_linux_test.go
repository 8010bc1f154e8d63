package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const requireRuntime = "GPUMEM_REQUIRE_ONNXRUNTIME"

// findLibrary falls back on the one in the Python package.
func findLibrary(t *testing.T) string {
	if named := os.Getenv("ONNXRUNTIME_LIBRARY"); named != "" {
		return named
	}
	paths, _ := exec.CommandContext(t.Context(), "python3", "-c", `import sys; print("\n".join(sys.path))`).Output()
	for dir := range strings.Lines(string(paths)) {
		if found, _ := filepath.Glob(filepath.Join(strings.TrimSpace(dir), "onnxruntime/capi/libonnxruntime.so*")); len(found) > 0 {
			return found[0]
		}
	}
	testkit.SkipUnlessRequired(t, requireRuntime, "this test needs ONNX Runtime: set $ONNXRUNTIME_LIBRARY, or install its Python package")
	return ""
}

// openOnCPU leaves the session for the caller to close.
func openOnCPU(t *testing.T, limit int, model []byte) (*session, *gpumem.Allocator, error) {
	ort, err := loadAPI(findLibrary(t))
	if err != nil {
		t.Fatal(err)
	}
	dev := testdev.Open(t)
	pool := must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Name: "onnx", Kind: gpumem.Host, Limit: limit}))
	engine, err := openSession(t.Context(), ort, testdev.NewStream(t, dev), pool, model)
	return engine, pool, err
}

func inferAndVerify(t *testing.T, engine *session, net network, batch int) {
	t.Helper()
	input := randomValues(batch*inputWidth, 1)
	output, err := infer(t.Context(), engine, input)
	if err == nil {
		err = net.verify(input, output)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func closeAndExpectEmpty(t *testing.T, engine *session) {
	t.Helper()
	if err := engine.close(); err != nil { // which reports any block that the engine has kept
		t.Error(err)
	}
	if stats := engine.pool.Stats(); stats.InUse != 0 {
		t.Errorf("after the session: %v", stats)
	}
}

func TestProgram(t *testing.T) {
	program, library := testdev.Program(t, "examples/onnx"), findLibrary(t)
	for _, c := range []struct {
		args     []string
		exitCode int
		want     string
	}{
		{nil, 0, "the result is right"},
		{[]string{"-limit=4", "-batch=4096"}, 1, "out of memory"},
		{[]string{"-batch=0"}, 1, "at least 1"},
		{[]string{"-library", filepath.Join(t.TempDir(), "absent.so")}, 1, "with -library"},
	} {
		got := testdev.Run(t, program, append([]string{"-library", library}, c.args...)...)
		if got.ExitCode != c.exitCode || !strings.Contains(got.Stdout+got.Stderr, c.want) {
			t.Errorf("%v gave %+v, want %q", c.args, got, c.want)
		}
	}
}

func TestWeightsAndIntermediatesComeFromThePool(t *testing.T) {
	net := newNetwork()
	engine, pool, err := openOnCPU(t, 0, net.onnx())
	if err != nil {
		t.Fatal(err)
	}
	defer closeAndExpectEmpty(t, engine)
	weights := 0
	for _, l := range net {
		weights += 4 * len(l.weights)
	}
	loaded := pool.Stats()
	if loaded.InUse < weights {
		t.Errorf("the weights take %d bytes, and the pool has: %v", weights, loaded)
	}
	// From the second run of a shape on, the engine packs its intermediates into one block.
	for _, batch := range []int{5, 5, 1, 64} {
		before := pool.Stats()
		inferAndVerify(t, engine, net, batch)
		const inputAndOutput = 2
		if after := pool.Stats(); after.Allocs-before.Allocs <= inputAndOutput || after.InUse != loaded.InUse {
			t.Errorf("a batch of %d took the pool from %v to %v", batch, before, after)
		}
	}

	const batch = 8192
	if _, err := infer(t.Context(), engine, make([]float32, batch*inputWidth)); err != nil {
		t.Fatal(err)
	}
	if stats, twoHiddenLayers := pool.Stats(), 2*batch*hiddenWidth*4; stats.PeakReserved < twoHiddenLayers || stats.InUse != loaded.InUse {
		t.Errorf("%d bytes were live at once and then freed, but the pool has: %v", twoHiddenLayers, stats)
	}
}

func TestRunOverTheLimitFailsAndTheSessionGoesOn(t *testing.T) {
	net := newNetwork()
	engine, _, err := openOnCPU(t, 6<<20, net.onnx())
	if err != nil {
		t.Fatal(err)
	}
	defer closeAndExpectEmpty(t, engine)
	// The input and output fit, and no hidden layer does.
	if _, err := infer(t.Context(), engine, make([]float32, 8192*inputWidth)); !errors.Is(err, gpumem.ErrOutOfMemory) {
		t.Errorf("got %v", err)
	}
	if overdraft := engine.allocator.unlimited.Stats(); overdraft.Allocs != 1 || overdraft.Reserved != 0 {
		t.Errorf("the run should have stopped after one node and repaid its overdraft: %v", overdraft)
	}
	inferAndVerify(t, engine, net, 16)
}

func TestFailedLoadLeavesNothing(t *testing.T) {
	if _, pool, err := openOnCPU(t, 128<<10, newNetwork().onnx()); !errors.Is(err, gpumem.ErrOutOfMemory) || pool.Stats().InUse != 0 {
		t.Errorf("weights over the limit gave %v, and left %v", err, pool.Stats())
	}
	if _, _, err := openOnCPU(t, 0, []byte("no model")); err == nil || !strings.Contains(err.Error(), "protobuf") {
		t.Errorf("a broken model gave %v", err)
	}
}

// The stand-in driver runs no kernels, so the CUDA path gets only as far as asking for its provider.
func TestBesideAStandInGPU(t *testing.T) {
	ort, err := loadAPI(findLibrary(t))
	if err != nil {
		t.Fatal(err)
	}
	dev := testdev.OpenNamed(t, "cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	s, net := testdev.NewStream(t, dev), newNetwork()
	ort.CreateCUDAProviderOptions = func(*uintptr) status { return 0 }
	ort.ReleaseCUDAProviderOptions = func(uintptr) {}
	given := map[string]string{}
	ort.UpdateCUDAProviderOptions = func(_ uintptr, keys, values []*byte, count int) status {
		clear(given) // as the header says
		for i := range count {
			given[unix.BytePtrToString(keys[i])] = unix.BytePtrToString(values[i])
		}
		return 0
	}
	ort.UpdateCUDAProviderOptionsWithValue = func(_ uintptr, key string, value uintptr) status {
		given[key] = fmt.Sprint(value)
		return 0
	}
	ort.SessionOptionsAppendExecutionProvider_CUDA_V2 = func(_, _ uintptr) status { return 0 }
	if _, err := openSession(t.Context(), ort, s, dev.Allocator(gpumem.GPU), net.onnx()); err == nil || !strings.Contains(err.Error(), "fallback") {
		t.Errorf("with no CUDA provider, the session should refuse to fall back on the CPU: %v", err)
	}
	if given["device_id"] != "0" || given["user_compute_stream"] != fmt.Sprint(s.Handle()) {
		t.Errorf("the provider's options are %v", given)
	}

	engine, err := openSession(t.Context(), ort, s, dev.Allocator(gpumem.Host), net.onnx())
	if err != nil {
		t.Fatal(err)
	}
	defer closeAndExpectEmpty(t, engine)
	inferAndVerify(t, engine, net, 16)
}

func TestVerifyRefusesWrongOutput(t *testing.T) {
	net, input := newNetwork(), randomValues(inputWidth, 1)
	output := input
	for _, l := range net {
		output = l.apply(output)
	}
	for _, wrong := range []float32{output[3] + 0.001, float32(math.NaN())} {
		if output[3] = wrong; net.verify(input, output) == nil {
			t.Errorf("%g was accepted", wrong)
		}
	}
}
