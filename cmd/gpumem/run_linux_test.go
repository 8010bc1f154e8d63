package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

func failing(err error) io.Writer { return writerFunc(func([]byte) (int, error) { return 0, err }) }

func TestLostOutputIsAFailure(t *testing.T) {
	for _, c := range []struct {
		args   []string
		err    error
		status int
		want   string
	}{
		{[]string{"run", "-n2", "echo"}, syscall.ENOSPC, 1, "output is lost: no space left"},
		{[]string{"run", "-n1", "sh", "-c", "echo; exit 7"}, syscall.ENOSPC, 7, "output is lost"},
		{[]string{"run", "-n2", "sh", "-c", "echo; sleep 1000"}, syscall.EPIPE, 141, "broken pipe"},
		{[]string{"info"}, syscall.ENOSPC, 1, "no space left"},
		{[]string{"--version"}, syscall.ENOSPC, 1, "no space left"},
		{[]string{"load", "--help"}, syscall.ENOSPC, 1, "no space left"},
		{[]string{"replay", writeLog(t, "allocate,0xa,256,0")}, syscall.ENOSPC, 1, "no space left"},
	} {
		var stderr strings.Builder
		if status := run(t.Context(), c.args, failing(c.err), &stderr); status != c.status || !strings.Contains(stderr.String(), c.want) {
			t.Errorf("%q: status %d, %q", c.args, status, &stderr)
		}
	}
	if status := run(t.Context(), []string{"run", "-n1", "sh", "-c", "echo >&2"}, io.Discard, failing(syscall.ENOSPC)); status != 1 {
		t.Errorf("with standard error lost, the status is %d", status)
	}
}

func TestRunStopsThoughNobodyReadsItsOutput(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes three seconds")
	}
	t.Parallel()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	blocked := writerFunc(func([]byte) (int, error) {
		interrupt()
		<-t.Context().Done()
		return 0, io.ErrClosedPipe
	})
	if status := run(ctx, []string{"run", "-n2", "--grace=0", "sh", "-c", "echo; sleep 1000"}, blocked, blocked); status != 1 {
		t.Errorf("status %d", status)
	}
}

func TestAKilledRunLeavesNothing(t *testing.T) {
	// Rank 1 ends first, so that a process group leaves the middle of the list.
	script := `test $RANK = 1 && exit; sleep 100 & sleep 0.1; echo $! "$GPUMEM_RENDEZVOUS"; wait`
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "run", "-n3", "sh", "-c", script)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "TMPDIR=.", roleVariable+"=command")
	lines := bufio.NewScanner(must.Get(cmd.StdoutPipe()))
	must.Pass(t, cmd.Start())
	var children []string
	for len(children) < 2 && lines.Scan() {
		children = append(children, strings.Fields(lines.Text())[1])
	}
	if left := must.Get(os.ReadDir(cmd.Dir)); len(children) != 2 || len(left) != 1 || !strings.HasPrefix(strings.Fields(lines.Text())[2], "/") {
		t.Fatalf("the job has the folders %v, and printed %q", left, lines.Text())
	}
	must.Pass(t, cmd.Process.Kill())
	_ = cmd.Wait() // It reports the kill.
	for _, child := range children {
		testkit.Eventually(t, "a rank's child has ended", func() bool {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%s/stat", child))
			return err != nil || strings.Contains(string(stat), ") Z ")
		})
	}
	testkit.Eventually(t, "the folder is gone", func() bool { return len(must.Get(os.ReadDir(cmd.Dir))) == 0 })
}
