package main

import (
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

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
				if want := fmt.Sprintf("rank %d of %d: all 512 values are right on %s", rank, c.ranks, device); got.ExitCode != 0 || !strings.Contains(got.Stdout, want) {
					t.Fatalf("want %q, got %+v", want, got)
				}
			}
		})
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
