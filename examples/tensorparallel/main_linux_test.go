package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestUnderEachLauncher(t *testing.T) {
	program, device := testdev.Program(t, "examples/tensorparallel"), testdev.Open(t).Info().Name
	for _, c := range []struct {
		name     string
		ranks    int
		launcher func(*testing.T) []string
	}{
		{"alone", 1, func(*testing.T) []string { return nil }},
		{"gpumem", 3, func(t *testing.T) []string { return []string{testdev.Program(t, "cmd/gpumem"), "run", "-n", "3", "--"} }},
		{"torchrun", 2, torchrun},
		{"mpirun", 4, mpirun},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			command := slices.Concat(testkit.LoopbackOnly(t), c.launcher(t), []string{program})
			got := testdev.Run(t, command[0], command[1:]...)
			for rank := range c.ranks {
				if want := fmt.Sprintf("rank %d of %d: 5 replays of 4 layers are right on %s", rank, c.ranks, device); got.ExitCode != 0 || !strings.Contains(got.Stdout, want) {
					t.Fatalf("want %q, got %+v", want, got)
				}
			}
		})
	}
}

// On one GPU, only goroutines take the barrier of flags that ranks with a GPU each would.
func TestAsGoroutines(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	t.Setenv("GPUMEM_DEVICE", testdev.Open(t).Info().Name)
	if err := group.Run(ctx, 2, work); err != nil {
		t.Fatal(err)
	}
}

func TestComparisonNoticesAMissingRow(t *testing.T) {
	for _, dense := range []bool{false, true} {
		random := rand.New(rand.NewPCG(3, 4))
		model, input := newModel(random, dense), randomValues(random, tokens*width, -1, 1)
		var got []dtype.F16
		for _, value := range reference(model, input) {
			got = append(got, dtype.ToF16(value))
		}
		if err := compare(got, reference(model, input)); err != nil {
			t.Fatal(err)
		}
		clear(model[depth-1].matrix[:width])
		if compare(got, reference(model, input)) == nil {
			t.Errorf("dense %t: a model that lacks a row passed for the whole one", dense)
		}
	}
}

func torchrun(t *testing.T) []string {
	command := []string{"torchrun"}
	if _, err := exec.LookPath(command[0]); err != nil {
		command = []string{testdev.Python(t, "torch"), "-m", "torch.distributed.run"} // the same program, without its script
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	host, port, _ := net.SplitHostPort(listener.Addr().String())
	return append(command, "--no-python", "--nproc-per-node=2", "--master-addr="+host, "--master-port="+port)
}

func mpirun(t *testing.T) []string {
	version, _ := exec.CommandContext(t.Context(), "mpirun", "--version").Output()
	if !strings.Contains(string(version), "Open MPI") {
		t.Skip("Open MPI's mpirun is not installed")
	}
	return []string{
		"env", "TMPDIR=" + t.TempDir(), "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
		"--mca", "oob_tcp_if_include", "lo", "--mca", "plm_rsh_agent", "false", "-n", "4",
	}
}
