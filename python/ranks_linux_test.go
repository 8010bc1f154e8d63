package python_test

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const exampleOfRanks = "../examples/pytorch/tensor_parallel.py"

// TestRanks runs the scenarios of tests/ranks, and the example. On a GPU all the ranks share it.
func TestRanks(t *testing.T) {
	parallelOnHost(t)
	readSources()
	_, _ = os.ReadDir("../cmd/libgpumem") // for the test cache too
	_, _ = os.Stat(exampleOfRanks)
	python, device := testdev.Python(t, "torch", "numpy"), testdev.Open(t).Info().Name
	here, onHost := must.Get(filepath.Abs(".")), device == "host"
	env := []string{
		"env", library(t), "GPUMEM_DEVICE=" + device, "OMP_NUM_THREADS=1",
		"PYTHONPATH=" + here + "/src:" + here + "/tests:" + here + "/tests/torch_pool",
	}
	job := []string{python, "tests/ranks/job.py"}
	run := func(name string, runsHere bool, test func(*testing.T)) {
		if runsHere {
			t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
		}
	}

	run("Scenarios", true, func(t *testing.T) {
		size, modules := 2, []string{"memory", "norms", "captures", "streams", "misuse"}
		if onHost {
			size, modules = 3, []string{"memory", "norms", "misuse"}
		}
		got := torchrun(t, env, size, slices.Concat(job, modules))
		for rank := range size {
			expectPassed(t, got, rank, modules...)
		}
	})
	run("Example", true, func(t *testing.T) {
		how := "as replays of one graph on " + device
		if onHost {
			how = "on the host device, without a graph"
		}
		got := torchrun(t, env, 2, []string{python, exampleOfRanks})
		if got.ExitCode != 0 || strings.Count(got.Stdout, "of 2: 8 steps of 4 layers are right "+how+"\n") != 2 {
			t.Errorf("exit status %d\n%s%s", got.ExitCode, got.Stdout, got.Stderr)
		}
	})
	kill := func(t *testing.T, env []string, scenario string) testdev.Outcome {
		got := testdev.RunRanks(t, 2, slices.Concat(env, job, []string{scenario})...)
		if got[1].ExitCode != -1 {
			t.Errorf("rank 1 was not killed: %+v", got[1])
		}
		expectPassed(t, got[0], 0, scenario)
		return got[0]
	}
	run("Death", true, func(t *testing.T) {
		if got := kill(t, env, "failures.the_survivor_gets_an_error"); !onHost && !strings.Contains(got.Stderr, "end in a CUDA error") {
			t.Errorf("nothing explained the fault:\n%s", got.Stderr)
		}
	})
	run("QuietDeath", !onHost, func(t *testing.T) { kill(t, env, "failures.the_survivor_can_keep_its_device") })

	// The stand-in is no GPU. It checks that no call breaks a capture in global mode.
	run("CapturesOnTheStandIn", onHost, func(t *testing.T) {
		for rank, got := range testdev.RunRanks(t, 2, slices.Concat(env, standInEnv(t), job, []string{"captures"})...) {
			expectPassed(t, got, rank, "captures")
		}
	})
	run("ADeviceEachOnTheStandIn", onHost, func(t *testing.T) {
		for rank, got := range testdev.RunRanks(t, 2, slices.Concat(env, standInEnv(t), []string{python, "tests/ranks/two_gpus.py"})...) {
			if got.Stdout != fmt.Sprintf("cuda:%d\n", rank) {
				t.Errorf("rank %d: %+v", rank, got)
			}
		}
	})
	run("QuietDeathOnTheStandIn", onHost, func(t *testing.T) {
		kill(t, slices.Concat(env, standInEnv(t)), "failures.the_survivor_can_keep_its_device")
	})
}

func torchrun(t *testing.T, env []string, size int, program []string) testdev.Outcome {
	listener := must.Get(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	port := listener.Addr().(*net.TCPAddr).Port
	must.Do(listener.Close())
	command := slices.Concat(testkit.LoopbackOnly(t), env, []string{
		program[0], "-m", "torch.distributed.run", "--master-addr=127.0.0.1", fmt.Sprint("--master-port=", port), fmt.Sprint("--nproc-per-node=", size),
	}, program[1:])
	return testdev.Run(t, command[0], command[1:]...)
}

// expectPassed takes names as job.py does.
func expectPassed(t *testing.T, got testdev.Outcome, rank int, names ...string) {
	t.Helper()
	var scenarios []string
	for _, name := range names {
		if strings.Contains(name, ".") {
			scenarios = append(scenarios, name)
			continue
		}
		for _, match := range scenarioPattern.FindAllStringSubmatch(string(must.Get(os.ReadFile("tests/ranks/"+name+".py"))), -1) {
			scenarios = append(scenarios, name+"."+match[2])
		}
	}
	missing := slices.DeleteFunc(slices.Clone(scenarios), func(name string) bool {
		return strings.Contains(got.Stdout, fmt.Sprintf("rank %d passed %s\n", rank, name))
	})
	if got.ExitCode != 0 || len(missing) > 0 || len(scenarios) == 0 || strings.Contains(got.Stderr, "could not close") {
		t.Fatalf("rank %d did not pass %q; exit status %d\n%s%s", rank, missing, got.ExitCode, got.Stdout, got.Stderr)
	}
}
