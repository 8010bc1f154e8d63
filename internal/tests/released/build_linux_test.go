package released

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// commit is the first release. scripts/api reads it here, and .ci/run repeats it.
const commit = "cc8f2101b9e257b2201b33fc1309d322268384c8"

const root = "../../.."

// release is a version of the command and of the Python package.
type release struct{ command, pythonPath string }

const requireHistory = "GPUMEM_REQUIRE_HISTORY"

// oldSource returns a folder with the files of commit, from the git history.
func oldSource(t *testing.T) string {
	if testing.Short() {
		t.Skip("-short builds no old release")
	}
	git := func(args ...string) *exec.Cmd {
		return exec.CommandContext(t.Context(), "git", append([]string{"-c", "safe.directory=" + must.Get(filepath.Abs(root)), "-C", root}, args...)...)
	}
	if output, err := git("cat-file", "-e", commit+"^{tree}").CombinedOutput(); err != nil {
		testkit.SkipUnlessRequired(t, requireHistory, "this test needs git and the commit %.7s; in a shallow clone, run git fetch --unshallow: %v %s", commit, err, output)
	}

	// Go's build cache goes by folder, so a folder that stays spares later runs the compiling.
	cache, err := os.UserCacheDir()
	if cache = filepath.Join(cache, "gpumem-test"); err != nil || os.MkdirAll(cache, 0o700) != nil {
		cache = t.TempDir()
	}
	source := filepath.Join(cache, commit)
	if _, err := os.Stat(source); err != nil {
		stage, archive := must.Get(os.MkdirTemp(cache, "stage")), filepath.Join(t.TempDir(), "old.tar")
		defer os.RemoveAll(stage)
		mustRun(t, git("archive", "-o", archive, commit))
		mustRun(t, exec.CommandContext(t.Context(), "tar", "-xf", archive, "-C", stage))
		_ = os.Rename(stage, source) // Another run may have been quicker.
	}
	return source
}

func buildOld(t *testing.T) release {
	source := oldSource(t)
	old := release{filepath.Join(t.TempDir(), "gpumem"), filepath.Join(source, "python", "src")}
	inSource := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = source, append(os.Environ(), "GOWORK=off")
		return cmd
	}
	if output, err := inSource("list", "-buildvcs=false", "-deps", "./cmd/gpumem").CombinedOutput(); err != nil {
		testkit.SkipUnlessRequired(t, requireHistory, "this test needs the modules that %.7s depends on: %v\n%s", commit, err, output)
	}
	mustRun(t, inSource("build", "-buildvcs=false", "-o", old.command, "./cmd/gpumem"))
	return old
}

func mustRun(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, output)
	}
}
