package group

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// OpenDevice loads the driver by name, so the sweep runs in a child whose loader finds the stand-in first.
func TestOpenDeviceRollsBackAtEveryCall(t *testing.T) {
	const folderVariable = "GPUMEM_TEST_DRIVER_FOLDER"
	folder := os.Getenv(folderVariable)
	if folder == "" {
		folder = t.TempDir()
		child := exec.CommandContext(t.Context(), must.Get(os.Executable()), "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), folderVariable+"="+folder, "LD_LIBRARY_PATH="+folder, "GPUMEM_DEVICE=")
		if out, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		} else if bytes.Contains(out, []byte("--- SKIP")) {
			t.Skipf("%s", out)
		}
		return
	}
	lib := standin.New(t, standin.Config{GPUs: 2})
	must.Pass(t, os.Symlink(lib.Path, filepath.Join(folder, "libcuda.so.1")))
	must.Pass(t, Run(t.Context(), 2, func(_ context.Context, g *Group) error {
		refusals := 0
		for nth, reached := 1, g.Rank() == 1; reached; nth++ {
			lib.Fail("", nth, int(cu.ERROR_UNKNOWN))
			dev, err := g.OpenDevice()
			reached = !lib.FailurePending()
			lib.Fail("", 0, 0)
			if err != nil {
				refusals++
			} else if name := dev.Info().Name; name != "cuda:1" {
				t.Errorf("failing call %d put rank 1 on %s", nth, name)
			}
			must.Pass(t, dev.Close())
			if live := lib.Live(); live != "" || err != nil && !reached {
				t.Fatalf("failing call %d gave %v and left %q", nth, err, live)
			}
		}
		if g.Rank() == 1 && refusals == 0 {
			t.Error("no failure reached OpenDevice")
		}
		return nil
	}))
}
