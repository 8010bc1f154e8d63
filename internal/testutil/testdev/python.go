package testdev

import (
	"bytes"
	"os/exec"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// Looking for a module is quick; importing PyTorch takes seconds.
const findModules = `
import importlib.util, sys
if sys.version_info < (3, 10):
    sys.exit("it is older than 3.10")
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
sys.exit("it lacks " + ", ".join(missing) if missing else 0)`

// Python is the path of a python3 that has the modules. Without one the test is skipped, or fails if
// $GPUMEM_REQUIRE_PYTHON is set.
func Python(tb testing.TB, modules ...string) string {
	tb.Helper()
	if testing.Short() {
		tb.Skip("-short starts no Python")
	}
	const required = "GPUMEM_REQUIRE_PYTHON"
	python, err := exec.LookPath("python3")
	if err != nil {
		testkit.SkipUnlessRequired(tb, required, "this test needs Python: %v", err)
	}
	probe := exec.CommandContext(tb.Context(), python, append([]string{"-c", findModules}, modules...)...)
	if output, err := probe.CombinedOutput(); err != nil {
		testkit.SkipUnlessRequired(tb, required, "%s will not do: %s (%v)", python, bytes.TrimSpace(output), err)
	}
	return python
}
