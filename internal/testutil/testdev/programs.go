package testdev

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"
)

const (
	module         = "github.com/gpumem/gpumem"
	programTimeout = time.Minute
)

// Program is the path of the binary of a folder such as "examples/quickstart". It comes from $GPUMEM_BIN if that is
// set, as on a host with no Go, and is otherwise built for this test.
func Program(tb testing.TB, folder string) string {
	tb.Helper()
	name := path.Base(folder)
	if runtime.GOOS == "windows" {
		name += ".exe"
	}
	if dir := os.Getenv("GPUMEM_BIN"); dir != "" {
		binary := filepath.Join(dir, name)
		if _, err := os.Stat(binary); err != nil {
			tb.Fatalf("$GPUMEM_BIN lacks %s; make the bundle with a pattern that matches it: %v", folder, err)
		}
		return binary
	}
	binary := filepath.Join(tb.TempDir(), name)
	build := exec.CommandContext(tb.Context(), "go", "build", "-buildvcs=false", "-o", binary, module+"/"+folder)
	if output, err := build.CombinedOutput(); err != nil {
		tb.Fatalf("build %s: %v\n%s", folder, err, output)
	}
	return binary
}

// Outcome is what a program printed, and how it ended.
type Outcome struct {
	Stdout, Stderr string
	ExitCode       int
}

// Run runs a binary to its end, in the test's environment. The test fails if it cannot start or takes over a minute.
func Run(tb testing.TB, binary string, args ...string) Outcome {
	tb.Helper()
	got, err := run(tb.Context(), binary, args...)
	if err != nil {
		tb.Fatal(err)
	}
	return got
}

// RunRanks is Run for a command that is started once for each rank of a job. Unlike a launcher, it leaves the others alone
// when one fails.
func RunRanks(tb testing.TB, size int, command ...string) []Outcome {
	tb.Helper()
	got, errs, folder := make([]Outcome, size), make([]error, size), tb.TempDir()
	var all sync.WaitGroup
	for rank := range size {
		env := []string{fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), "GPUMEM_RENDEZVOUS=" + folder}
		all.Go(func() { got[rank], errs[rank] = run(tb.Context(), "env", append(env, command...)...) })
	}
	all.Wait()
	if err := errors.Join(errs...); err != nil {
		tb.Fatalf("%v\nthe ranks that ended: %+v", err, got)
	}
	return got
}

func run(ctx context.Context, binary string, args ...string) (Outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, programTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && (!exited || ctx.Err() != nil) {
		return Outcome{}, fmt.Errorf("run %s: %w\n%s%s", binary, errors.Join(err, ctx.Err()), &stdout, &stderr)
	}
	return Outcome{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: cmd.ProcessState.ExitCode()}, nil
}
