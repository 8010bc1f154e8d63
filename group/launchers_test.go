package group_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const launchedVariable = "GPUMEM_TEST_LAUNCHED"

// TestLaunched is the program that the launchers run.
func TestLaunched(t *testing.T) {
	mode := os.Getenv(launchedVariable)
	if mode == "" {
		t.Skip("other tests run this one")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 40*time.Second)
	defer cancel()
	g, err := group.Join(ctx)
	must.Pass(t, err)
	exchangeValues(ctx, t, g)
	if mode == "restart" && os.Getenv("TORCHELASTIC_RESTART_COUNT") == "0" {
		os.Exit(3) //nolint:gocritic // The point is to leave without tidying.
	}
	must.Pass(t, g.Close())

	// Again as if on separate machines, so that the launcher's store carries every message.
	var cfg ranks.Config
	must.Pass(t, cfg.FromEnvironment(os.Getenv, ""))
	cfg.Node = fmt.Sprint(cfg.Rank)
	apart, err := ranks.Join(ctx, cfg)
	must.Pass(t, err)
	exchangeValues(ctx, t, (*group.Group)(apart))
	must.Pass(t, apart.Close())
	fmt.Printf("%v met in %T\n", g, cfg.Store)
}

// launch runs each command at once, followed by the program.
func launch(t *testing.T, size int, store string, env []string, commands ...[]string) {
	t.Helper()
	self, err := os.Executable()
	must.Pass(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
	defer cancel()
	outputs := make([]string, len(commands))
	var all sync.WaitGroup
	for i, command := range commands {
		command = append(command, self, "-test.run=^TestLaunched$")
		cmd := exec.CommandContext(ctx, command[0], command[1:]...)
		cmd.Env, cmd.WaitDelay = append(append(os.Environ(), launchedVariable+"=once"), env...), time.Second
		all.Go(func() {
			output, err := cmd.CombinedOutput()
			if outputs[i] = string(output); err != nil {
				t.Errorf("%v: %v", command, err)
			}
		})
	}
	all.Wait()
	for rank := range size {
		if want := fmt.Sprintf("rank %d of %d met in %s", rank, size, store); t.Failed() || !strings.Contains(strings.Join(outputs, ""), want) {
			t.Fatalf("want %q in:\n%s", want, outputs)
		}
	}
}

func TestAlone(t *testing.T) { launch(t, 1, "*rankstore.Memory", nil, nil) }

func TestUnderGpumemRun(t *testing.T) {
	t.Parallel()
	launch(t, 3, "rankstore.Folder", nil, []string{testdev.Program(t, "cmd/gpumem"), "run", "-n", "3", "--"})
}

func torchrun(t *testing.T, args ...string) []string {
	return append([]string{testdev.Python(t, "torch"), "-m", "torch.distributed.run", "--no-python", "--master-addr=127.0.0.1"}, args...)
}

func freePort(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must.Pass(t, err)
	defer listener.Close()
	return fmt.Sprint("--master-port=", listener.Addr().(*net.TCPAddr).Port)
}

func TestUnderTorchrunWithARestart(t *testing.T) {
	t.Parallel()
	launch(t, 3, "*rankstore.Torch", []string{launchedVariable + "=restart"}, torchrun(t, freePort(t), "--nproc-per-node=3", "--max-restarts=1"))
}

func TestUnderTwoTorchruns(t *testing.T) {
	t.Parallel()
	port := freePort(t)
	agent := func(node string) []string {
		return torchrun(t, port, "--nnodes=2", "--nproc-per-node=2", "--node-rank="+node)
	}
	launch(t, 4, "*rankstore.Torch", nil, agent("0"), agent("1"))
}

func TestUnderMpirun(t *testing.T) {
	t.Parallel()
	if version, _ := exec.CommandContext(t.Context(), "mpirun", "--version").Output(); !strings.Contains(string(version), "Open MPI") {
		t.Skip("Open MPI's mpirun is not installed")
	}
	env := []string{
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_plm_rsh_agent=false",
	}
	mpirun, folder := []string{"mpirun", "--oversubscribe", "--bind-to", "none", "-n", "3"}, t.TempDir()
	launch(t, 3, "rankstore.Folder", append(env, "GPUMEM_RENDEZVOUS="+folder), mpirun)
	if left, _ := os.ReadDir(folder); len(left) > 0 {
		t.Errorf("the job left %v", left)
	}
	launch(t, 3, "rankstore.Folder", append(env, "TMPDIR="+folder), mpirun)
}
