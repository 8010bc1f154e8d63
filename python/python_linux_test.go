// Package python_test runs the Python package's tests, which start this binary again as their owner.
package python_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const ownerFlag = "--be-the-owner"

// clientTests are those that need neither the C library nor PyTorch.
var clientTests = []string{"tests", "--ignore", "tests/library", "--ignore-glob", "tests/test_torch*.py"}

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == ownerFlag {
		os.Exit(beTheOwner())
	}
	m.Run()
	_ = os.RemoveAll(built.folder)
}

var built struct {
	sync.Mutex
	folder string
}

// library is the setting that names a libgpumem.so. Linking one takes seconds, so the tests share it.
func library(t *testing.T) string {
	if os.Getenv("GPUMEM_BIN") != "" { // A bundle has it ready.
		return "GPUMEM_LIBRARY=" + must.Get(filepath.Abs(testdev.Library(t)))
	}
	built.Lock()
	defer built.Unlock()
	if built.folder == "" {
		content := must.Get(os.ReadFile(testdev.Library(t)))
		built.folder = must.Get(os.MkdirTemp("", "libgpumem"))
		must.Do(os.WriteFile(filepath.Join(built.folder, "libgpumem.so"), content, 0o600))
	}
	return "GPUMEM_LIBRARY=" + filepath.Join(built.folder, "libgpumem.so")
}

// parallelOnHost leaves a GPU to one test at a time, since some measure its free memory.
func parallelOnHost(t *testing.T) {
	if testdev.Open(t).Info().Backend == "host" {
		t.Parallel()
	}
}

func pytest(t *testing.T, python string, env []string, args ...string) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, python, append([]string{"-m", "pytest", "-q", "-rsf", "--tb=short", "--maxfail=5", "-p", "no:cacheprovider"}, args...)...)
	cmd.Env = append(append(os.Environ(), "GPUMEM_TEST_OWNER="+must.Get(os.Executable()),
		"PYTHONPATH="+must.Get(filepath.Abs("src")), "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "PYTHONUNBUFFERED=1"), env...)
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	if t.Logf("%s", output); err != nil {
		t.Fatal(err)
	}
}

// readSources makes the test cache notice a change in a file that only Python opens.
func readSources() {
	for _, pattern := range []string{"src/gpumem/*", "src/gpumem/csrc/*", "tests/*.py", "tests/library/*", "tests/library/mock/*", "tests/ranks/*", "tests/torch_standin/*", "*.toml", "backend/*"} {
		for _, path := range must.Get(filepath.Glob(pattern)) {
			_, _ = os.Stat(path)
		}
	}
}

func TestClient(t *testing.T) {
	parallelOnHost(t)
	readSources()
	pytest(t, testdev.Python(t, "pytest", "numpy"), nil, clientTests...)
}

func TestPyTorch(t *testing.T) {
	parallelOnHost(t)
	pytest(t, testdev.Python(t, "pytest", "numpy", "torch"), nil, "tests/test_torch.py")
}

// The stand-in is no GPU. It checks the client's symbols, contexts and order of calls where there is none.
func TestClientOnTheStandIn(t *testing.T) {
	parallelOnHost(t)
	python := testdev.Python(t, "pytest", "numpy")
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("TestClient has the real driver")
	}
	pytest(t, python, standInEnv(t), clientTests...)
}

// standInEnv makes a child process take the stand-in for the CUDA driver.
func standInEnv(t *testing.T) []string {
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "libcuda.so.1"), must.Get(os.ReadFile(standin.New(t, standin.Config{}).Path)), 0o600); err != nil {
		t.Fatal(err)
	}
	return []string{"GPUMEM_DEVICE=cuda:0", "GPUMEM_TEST_STANDIN=" + filepath.Join(folder, "libcuda.so.1"), "LD_LIBRARY_PATH=" + folder}
}

func TestWheelWorksWithoutSitePackages(t *testing.T) {
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("packaging does not depend on the device")
	}
	python, root := testdev.Python(t, "build", "setuptools"), t.TempDir()
	folder := filepath.Join(root, "python")
	must.Do(os.CopyFS(folder, os.DirFS(".")))
	must.Do(os.CopyFS(filepath.Join(root, "cmd/libgpumem"), os.DirFS("../cmd/libgpumem")))
	t.Setenv("PATH", "") // so that there is no Go
	got := testdev.Run(t, python, "-m", "build", "--wheel", "--no-isolation", folder)
	if got.ExitCode != 0 || !strings.Contains(got.Stdout+got.Stderr, "without libgpumem.so, because Go is not installed") {
		t.Fatalf("%+v", got)
	}
	wheel := strings.Join(must.Get(filepath.Glob(filepath.Join(folder, "dist", "gpumem-*-py3-none-any.whl"))), " ")
	got = testdev.Run(t, python, "-I", "-S", "-c", `import sys, zipfile
sys.path.insert(0, sys.argv[1])
import gpumem
wheel = zipfile.ZipFile(sys.argv[1])
print(gpumem.attach.__name__, "gpumem/py.typed" in wheel.namelist(), b"#define GPUMEM_H" in wheel.read("gpumem/csrc/gpumem.h"))`, wheel)
	if got.Stdout != "attach True True\n" {
		t.Errorf("%+v", got)
	}
}
