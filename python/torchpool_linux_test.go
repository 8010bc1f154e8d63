package python_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/rival"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// The stand-in is no GPU, and this PyTorch has no CUDA. The allocator is compiled against its headers, and a C++ program
// calls it as a CUDA build would.
func TestTorchAllocatorOnTheStandIn(t *testing.T) {
	python := testdev.Python(t, "pytest", "torch")
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("TestTorchAllocator has the real driver")
	}
	t.Parallel()
	readSources()
	env := append(standInEnv(t), "GPUMEM_TEST_TORCH_STANDIN=1", library(t))
	gpu := testdev.OpenNamed(t, "cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	env = append(env, "GPUMEM_TEST_BUDGET="+rival.Start(t, gpu, 128<<20))
	pytest(t, python, env, "-o", "faulthandler_timeout=90", "tests/test_torch_pool.py")
}

var (
	scenarioPattern = regexp.MustCompile(`(?m)^@(scenario|compared|uninstalled)\(.*\ndef (\w+)`)
	resultPattern   = regexp.MustCompile(`(?m)^result .*`)
	skipPattern     = regexp.MustCompile(`(?m)^skipped: .*`)
)

// TestTorchAllocator runs each scenario of tests/torch_pool in a process of its own. They start together on an empty cache,
// as the ranks of a job do.
func TestTorchAllocator(t *testing.T) {
	if testdev.Open(t).Info().Backend == "host" {
		t.Skip("it needs a GPU")
	}
	python := testdev.Python(t, "torch")
	env := append(os.Environ(), library(t), "GPUMEM_CACHE="+t.TempDir(),
		"PYTHONPATH="+must.Get(filepath.Abs("src")), "PYTHONUNBUFFERED=1", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo",
		"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "GPUMEM_TEST_BUDGET="+rival.Start(t, testdev.Open(t), 1<<30))

	for _, path := range must.Get(filepath.Glob("tests/torch_pool/*.py")) {
		for _, match := range scenarioPattern.FindAllStringSubmatch(string(must.Get(os.ReadFile(path))), -1) {
			name := strings.TrimSuffix(filepath.Base(path), "py") + match[2]
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				command := []string{python, "tests/torch_pool/run.py", name}
				if strings.Contains(name, "ddp") {
					command = append(testkit.LoopbackOnly(t), command...)
				}
				var native string
				var reference sync.WaitGroup
				if match[1] == "compared" {
					reference.Go(func() { native = runScenario(t, env, command, "native") })
				}
				ours := runScenario(t, env, command, "gpumem")
				reference.Wait()
				got, want := resultPattern.FindAllString(ours, -1), resultPattern.FindAllString(native, -1)
				if match[1] == "compared" && !t.Failed() && (len(want) == 0 || !slices.Equal(got, want)) {
					again := resultPattern.FindAllString(runScenario(t, env, command, "native"), -1)
					t.Errorf("gpumem gave\n%q\nPyTorch's allocator gave\n%q\nand a second time\n%q", got, want, again)
				}
				if reason := skipPattern.FindString(ours); reason != "" {
					t.Skip(reason)
				}
			})
		}
	}
}

func runScenario(t *testing.T, env, command []string, allocator string) string {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, command[0], slices.Concat(command[1:], []string{allocator})...)
	cmd.Env, cmd.WaitDelay = slices.Concat(env, []string{"TORCHINDUCTOR_CACHE_DIR=" + t.TempDir()}), time.Second
	output, err := cmd.CombinedOutput()
	// The library reports a bad free on standard error, and goes on.
	if err != nil || strings.Contains(string(output), "gpumem: free") {
		t.Errorf("with the %s allocator: %v\n%s", allocator, err, output)
	}
	return string(output)
}
