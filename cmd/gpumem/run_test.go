//go:build unix

package main

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func sortedLines(text string) []string {
	return slices.Sorted(strings.SplitSeq(strings.TrimSuffix(text, "\n"), "\n"))
}

func TestRunLabelsLinesAndSetsVariables(t *testing.T) {
	script := `echo $RANK $LOCAL_RANK $WORLD_SIZE "$1"; printf 'a\r\nb\rc'; test -d "$GPUMEM_RENDEZVOUS" && echo "$GPUMEM_RENDEZVOUS" >&2`
	status, stdout, stderr := call(t, "run", "-n", "2", "--", "sh", "-c", script, "sh", "--help me")
	want := []string{"[0] 0 0 2 --help me", "[0] a", "[0] b", "[0] c", "[1] 1 1 2 --help me", "[1] a", "[1] b", "[1] c"}
	if got := sortedLines(stdout); status != 0 || !slices.Equal(got, want) {
		t.Fatalf("status %d, lines %q\n%s", status, got, stderr)
	}
	folder, labelled := strings.CutPrefix(sortedLines(stderr)[0], "[0] ")
	if _, err := os.Stat(folder); !labelled || !os.IsNotExist(err) {
		t.Errorf("the folder in %q is still there: %v", stderr, err)
	}
}

func TestRunLosesNoOutput(t *testing.T) {
	status, stdout, _ := call(t, "run", "-n2", "sh", "-c", `head -c 3000000 /dev/zero | tr '\0' x`)
	if got := strings.Count(stdout, "x"); status != 0 || got != 6000000 {
		t.Errorf("status %d, %d bytes", status, got)
	}
}

func TestRunStatus(t *testing.T) {
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{[]string{"-n3", "sh", "-c", `test $RANK = 1 && exit 7; sleep 1000`}, 7, "rank 1 exited with status 7"},
		{[]string{"-n2", "sh", "-c", `test $RANK = 0 && kill -9 $$; sleep 1000`}, 137, "rank 0 was ended by signal 9"},
		{[]string{"-n2", "--", "./no such\x1b program"}, 127, `no such\x1b program`},
		{[]string{"-n2", "--", t.TempDir()}, 126, "start rank 0"},
		{[]string{"-n0", "true"}, 2, "cannot have 0 ranks"},
		{[]string{"true"}, 2, "--ranks"},
		{[]string{"-n2"}, 2, "program"},
		{[]string{"-n2", "--"}, 2, "program"},
		{[]string{"-n2", "--grace=-1s", "true"}, 2, "negative"},
	} {
		status, _, stderr := call(t, append([]string{"run"}, c.args...)...)
		if status != c.status || !strings.Contains(stderr, c.want) {
			t.Errorf("%q: status %d, %q", c.args, status, stderr)
		}
	}
}

func TestRunKillsWhatWillNotStop(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	script := `if test $RANK = 0; then until test -s "$1"; do sleep 0.01; done; exit 3; fi
		(trap '' TERM; while :; do echo >>"$1"; sleep 0.01; done) & wait`
	if status, _, stderr := call(t, "run", "-n2", "--grace=100ms", "sh", "-c", script, "sh", log); status != 3 {
		t.Fatalf("status %d\n%s", status, stderr)
	}
	before, _ := os.ReadFile(log)
	time.Sleep(100 * time.Millisecond)
	if after, _ := os.ReadFile(log); len(after) != len(before) {
		t.Error("a rank's child is still running")
	}
}

func TestRunStopsOnASignal(t *testing.T) {
	script := `trap 'echo stopping; exit' TERM; echo ready; while :; do sleep 0.01; done`
	cmd := exec.CommandContext(t.Context(), testdev.Program(t, "cmd/gpumem"), "run", "-n2", "sh", "-c", script)
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for scanner := bufio.NewScanner(stdout); scanner.Scan(); {
		if lines = append(lines, scanner.Text()); len(lines) == 2 {
			_ = cmd.Process.Signal(syscall.SIGTERM)
		}
	}
	slices.Sort(lines)
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 143 || !slices.Equal(lines, []string{"[0] ready", "[0] stopping", "[1] ready", "[1] stopping"}) {
		t.Errorf("%v, lines %q", cmd.ProcessState, lines)
	}
}
