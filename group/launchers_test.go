package group_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const (
	launchedVariable = "GPUMEM_TEST_LAUNCHED"
	tagVariable      = "GPUMEM_TEST_TAG"
	crashedVariable  = "GPUMEM_TEST_CRASHED" // a file that rank 1 makes as it crashes
)

// TestLaunched is the program that the launchers run.
func TestLaunched(t *testing.T) {
	mode := os.Getenv(launchedVariable)
	if mode == "" {
		t.Skip("other tests run this one")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 80*time.Second)
	defer cancel()
	g, err := group.Join(ctx)
	must.Pass(t, err)
	exchangeValues(ctx, t, g)
	if mode == "crash" {
		crashOnce(ctx, t, g)
	}
	// Ranks of two jobs that run at once must not have met each other.
	tags, err := g.AllGather(ctx, []byte(os.Getenv(tagVariable)))
	if must.Pass(t, err); len(slices.CompactFunc(tags, bytes.Equal)) != 1 {
		t.Fatalf("met the ranks of another job: %q", tags)
	}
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

// crashOnce ends rank 1 of the first attempt, while rank 0 is too busy to notice until its agent stops it.
func crashOnce(ctx context.Context, t *testing.T, g *group.Group) {
	_, missing := os.Stat(os.Getenv(crashedVariable))
	err := g.Barrier(ctx)
	switch {
	case missing == nil:
		must.Pass(t, err)
		fmt.Printf("%v is back after %s restarts\n", g, os.Getenv("TORCHELASTIC_RESTART_COUNT"))
	case g.Rank() == 1:
		must.Pass(t, os.WriteFile(os.Getenv(crashedVariable), nil, 0o600))
		os.Exit(3)
	default:
		<-ctx.Done()
		t.Fatal("the agent did not restart this rank")
	}
}

// launch runs each command at once, followed by the program.
func launch(t *testing.T, size int, store string, env []string, commands ...[]string) (output string) {
	t.Helper()
	self, err := os.Executable()
	must.Pass(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 150*time.Second)
	defer cancel()
	outputs := make([]string, len(commands))
	var all sync.WaitGroup
	network := testkit.LoopbackOnly(t)
	for i, command := range commands {
		command = slices.Concat(network, command, []string{self, "-test.run=^TestLaunched$"})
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
	return strings.Join(outputs, "")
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
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

func TestUnderTorchrunWithARestart(t *testing.T) {
	t.Parallel()
	launch(t, 3, "*rankstore.Torch", []string{launchedVariable + "=restart"}, torchrun(t, "--master-port="+freePort(t), "--nproc-per-node=3", "--max-restarts=1"))
}

func TestUnderTwoTorchruns(t *testing.T) {
	t.Parallel()
	port := "--master-port=" + freePort(t)
	agent := func(node string) []string {
		return torchrun(t, port, "--nnodes=2", "--nproc-per-node=2", "--node-rank="+node)
	}
	launch(t, 4, "*rankstore.Torch", nil, agent("0"), agent("1"))
}

func TestTwoTorchrunsRejoinAfterACrash(t *testing.T) {
	t.Parallel()
	agent := slices.Clip(torchrun(t, "--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1",
		"--rdzv-backend=c10d", "--rdzv-id=test", "--rdzv-endpoint=127.0.0.1:"+freePort(t)))
	env := []string{launchedVariable + "=crash", crashedVariable + "=" + filepath.Join(t.TempDir(), "crashed")}
	output := launch(t, 2, "*rankstore.Torch", env, agent, agent)
	// The agents' counts differ, which is what could keep the ranks apart.
	for _, want := range []string{"is back after 0 restarts", "is back after 1 restarts"} {
		if !strings.Contains(output, want) {
			t.Errorf("want %q in:\n%s", want, output)
		}
	}
}

// mpich is MPICH's mpirun: the one that $GPUMEM_MPICH names, which must work, or else one on the path.
func mpich(t *testing.T, args ...string) []string {
	program, giveUp := os.Getenv("GPUMEM_MPICH"), t.Fatalf
	if program == "" {
		program, giveUp = "mpiexec.hydra", t.Skipf
	}
	if version, err := exec.CommandContext(t.Context(), program, "--version").Output(); !bytes.Contains(version, []byte("HYDRA")) {
		giveUp("%s is not MPICH's mpirun (%v); name that in $GPUMEM_MPICH", program, err)
	}
	return append([]string{program, "-launcher", "fork", "-localhost", "127.0.0.1"}, args...)
}

func TestUnderMPICH(t *testing.T) {
	t.Parallel()
	env := []string{"TMPDIR=" + t.TempDir()}
	launch(t, 3, "rankstore.Folder", env, mpich(t, "-n", "3"))
	launch(t, 1, "*rankstore.Memory", env, mpich(t, "-n", "1"))
	launch(t, 2, "rankstore.Folder", append(env, "WORLD_SIZE=2"), mpich(t, "-pmi-port", "-n", "2"))
	launch(t, 4, "rankstore.Folder", []string{"GPUMEM_RENDEZVOUS=" + t.TempDir()}, mpich(t, "-hosts", "127.0.0.1:2,localhost:2", "-n", "4"))
}

func TestNestedLaunchers(t *testing.T) {
	t.Parallel()
	testdev.NeedLinux(t, "telling which launcher started which")
	alone := []string{testdev.Program(t, "cmd/gpumem"), "run", "-n", "1", "--"}
	launch(t, 1, "*rankstore.Memory", nil, slices.Concat(mpich(t, "-n", "2"), alone))

	self, err := os.Executable()
	must.Pass(t, err)
	command := slices.Concat(testkit.LoopbackOnly(t), alone, mpich(t, "-n", "2", "-genv", launchedVariable, "once", self, "-test.run=^TestLaunched$"))
	got := testdev.Run(t, command[0], command[1:]...)
	if got.ExitCode == 0 || !strings.Contains(got.Stdout, "makes it a rank of a larger job") {
		t.Errorf("ranks of mpirun inside a job of one: %+v", got)
	}
}

func TestTwoMPICHJobsStayApart(t *testing.T) {
	t.Parallel()
	testdev.NeedLinux(t, "telling jobs apart without $GPUMEM_JOB")
	// Each job has a late rank, so the early ranks of the two would make a whole group. The shell stays their parent.
	job := func(late string) []string {
		return mpich(t, "-n", "2", "-genv", tagVariable, late, "sh", "-c", `test $PMI_RANK = $0 && sleep 0.5; "$@"; exit $?`, late)
	}
	launch(t, 2, "rankstore.Folder", []string{"TMPDIR=" + t.TempDir()}, job("0"), job("1"))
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
