// Package python_test runs the Python package's tests, which start this binary again as their owner.
package python_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const ownerFlag = "--be-the-owner"

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == ownerFlag {
		os.Exit(beTheOwner())
	}
	os.Exit(m.Run())
}

func pytest(t *testing.T, python string, env []string, args ...string) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, python, append([]string{"-m", "pytest", "-q", "-rsf", "--tb=short", "--maxfail=5", "-p", "no:cacheprovider"}, args...)...)
	cmd.Env = append(append(os.Environ(), env...), "GPUMEM_TEST_OWNER="+must.Get(os.Executable()),
		"PYTHONPATH="+must.Get(filepath.Abs("src")), "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "PYTHONUNBUFFERED=1")
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	if t.Logf("%s", output); err != nil {
		t.Fatal(err)
	}
}

// readSources makes the test cache notice a change in a file that only Python opens.
func readSources() {
	for _, pattern := range []string{"src/gpumem/*", "tests/*.py", "*.toml"} {
		for _, path := range must.Get(filepath.Glob(pattern)) {
			_, _ = os.Stat(path)
		}
	}
}

func TestClient(t *testing.T) {
	readSources()
	pytest(t, testdev.Python(t, "pytest", "numpy"), nil, "tests", "--ignore", "tests/test_torch.py")
}

func TestPyTorch(t *testing.T) {
	pytest(t, testdev.Python(t, "pytest", "numpy", "torch"), nil, "tests/test_torch.py")
}

// The stand-in is no GPU. It checks the client's symbols, contexts and order of calls where there is none.
func TestClientOnTheStandIn(t *testing.T) {
	python := testdev.Python(t, "pytest", "numpy")
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("TestClient has the real driver")
	}
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "libcuda.so.1"), must.Get(os.ReadFile(standin.New(t, standin.Config{}).Path)), 0o600); err != nil {
		t.Fatal(err)
	}
	env := []string{"GPUMEM_DEVICE=cuda:0", "GPUMEM_TEST_STANDIN=" + filepath.Join(folder, "libcuda.so.1"), "LD_LIBRARY_PATH=" + folder}
	pytest(t, python, env, "tests", "--ignore", "tests/test_torch.py")
}

func TestWheelWorksWithoutSitePackages(t *testing.T) {
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("packaging does not depend on the device")
	}
	python, folder := testdev.Python(t, "build", "setuptools"), t.TempDir()
	if err := os.CopyFS(folder, os.DirFS(".")); err != nil {
		t.Fatal(err)
	}
	if got := testdev.Run(t, python, "-m", "build", "--wheel", "--no-isolation", folder); got.ExitCode != 0 {
		t.Fatalf("%+v", got)
	}
	wheel := strings.Join(must.Get(filepath.Glob(filepath.Join(folder, "dist", "gpumem-*-py3-none-any.whl"))), " ")
	got := testdev.Run(t, python, "-I", "-S", "-c", `import sys, zipfile
sys.path.insert(0, sys.argv[1])
import gpumem
print(gpumem.attach.__name__, "gpumem/py.typed" in zipfile.ZipFile(sys.argv[1]).namelist())`, wheel)
	if got.Stdout != "attach True\n" {
		t.Errorf("%+v", got)
	}
}
