package observe_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// TestTracedProgram is the program of the tests below. It exits with nothing closed.
func TestTracedProgram(t *testing.T) {
	if os.Getenv("GPUMEM_TEST_TRACED") == "" {
		t.Skip("runs only as a child")
	}
	dev := must.Get(gpumem.Open("host"))
	workload{testdev.RigOn(t, dev), must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Limit: 256 * mib}))}.work(t)
	os.Exit(7)
}

func runTraced(t *testing.T, path string) (stderr string) {
	t.Helper()
	t.Setenv("GPUMEM_TEST_TRACED", "1")
	t.Setenv("GPUMEM_TRACE", path)
	out := testdev.Run(t, must.Get(os.Executable()), "-test.run=^TestTracedProgram$")
	if out.ExitCode != 7 {
		t.Fatalf("the program did not reach its end: %+v", out)
	}
	return out.Stderr
}

func TestVariableRecordsProgramsThatNeverClose(t *testing.T) {
	folder := t.TempDir()
	for _, c := range []struct{ rank, file string }{{"", "run.csv"}, {"", "run.2.csv"}, {"3", "run.rank3.csv"}} {
		t.Setenv("RANK", c.rank)
		stderr := runTraced(t, filepath.Join(folder, "run.csv"))
		if got := summarize(t, must.Get(os.ReadFile(filepath.Join(folder, c.file)))); got != workSummary {
			t.Errorf("%s has %+v", c.file, got)
		}
		if strings.Contains(stderr, c.file) == (c.file == "run.csv") {
			t.Errorf("for %s, the program said %q", c.file, stderr)
		}
	}
}

func TestVariableGivesEachOpenItsOwnFile(t *testing.T) {
	folder := t.TempDir()
	must.Pass(t, os.WriteFile(filepath.Join(folder, "run"), nil, 0o600))
	t.Setenv("GPUMEM_TRACE", filepath.Join(folder, "run"))
	first, second := must.Get(gpumem.Open("host")), must.Get(gpumem.Open("host"))
	const pairs = 8000 // enough to be written in batches
	for i, dev := range []*gpumem.Device{first, second} {
		s := must.Get(dev.NewStream())
		for range pairs + i {
			must.Pass(t, must.Get(s.Alloc(kib)).Free())
		}
		must.Pass(t, dev.Close())
	}
	for i, name := range []string{"run", "run.2"} {
		if got := summarize(t, must.Get(os.ReadFile(filepath.Join(folder, name)))); got != (summary{allocs: pairs + i, frees: pairs + i}) {
			t.Errorf("%s has %+v", name, got)
		}
	}
}

func TestVariableOutlastsARefusedClose(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run.csv")
	t.Setenv("GPUMEM_TRACE", path)
	dev := must.Get(gpumem.Open("host"))
	b := must.Get(must.Get(dev.NewStream()).Alloc(kib))
	release := must.Get(b.Hold())
	if err := dev.Close(); !errors.Is(err, gpumem.ErrBusy) {
		t.Fatalf("Close gave %v", err)
	}
	release()
	must.Pass(t, errors.Join(b.Free(), dev.Close()))
	if got := summarize(t, must.Get(os.ReadFile(path))); got != (summary{allocs: 1, frees: 1}) {
		t.Errorf("the log has %+v", got)
	}
}

func TestVariableWithBadPath(t *testing.T) {
	folder := t.TempDir()
	for path, want := range map[string]string{folder: "that is a folder", filepath.Join(folder, "missing", "run.csv"): "cannot record there"} {
		t.Setenv("GPUMEM_TRACE", path)
		dev, err := gpumem.Open("host")
		if dev != nil || err == nil {
			t.Fatalf("%s was accepted", path)
		}
		wantText(t, err.Error(), "GPUMEM_TRACE=", want)
	}
}

func TestVariableWithFullDisk(t *testing.T) {
	if _, err := os.Stat("/dev/full"); err != nil {
		t.Skip(err)
	}
	if stderr := runTraced(t, "/dev/full"); strings.Count(stderr, "no space left") != 1 {
		t.Errorf("the program said %q", stderr)
	}
}
