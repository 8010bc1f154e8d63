package testranks

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

const partVariable = "GPUMEM_TEST_RANK"

// part is what a child is told.
type part struct {
	Config
	Test string
	Rank int
	Dir  string
}

// The files by which children report.
func (p part) struckFile() string { return filepath.Join(p.Dir, "struck") }
func (p part) playedFile() string { return filepath.Join(p.Dir, fmt.Sprint("played", p.Rank)) }

var claimed sync.Map

// beChildOrClaim plays a child's part and ends its test. In the parent it returns.
func beChildOrClaim(t *testing.T, fn Func) {
	t.Helper()
	var p part
	if json.Unmarshal([]byte(os.Getenv(partVariable)), &p) != nil {
		if _, again := claimed.LoadOrStore(t, true); again {
			t.Fatal("a test can start processes once; use a subtest for each job")
		}
		return
	}
	if p.Test != t.Name() {
		t.Fatalf("%s starts processes, so its subtest %s cannot", t.Name(), p.Test)
	}
	touch(t, p.playedFile())
	play(t, p.Config, p.Rank, rankstore.Folder(p.Dir), fn, func(*Rank) {
		if touch(t, p.struckFile()); p.Fault.Kill {
			self, _ := os.FindProcess(os.Getpid())
			_ = self.Kill()
			select {}
		}
	})
	t.SkipNow() // What follows in the test is the parent's. A failure so far still counts.
}

func touch(t *testing.T, path string) {
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Error(err)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func runProcesses(t *testing.T, cfg Config) bool {
	t.Helper()
	shared := part{Config: cfg, Test: t.Name(), Dir: t.TempDir()}
	var all sync.WaitGroup
	for rank := range cfg.Size {
		p := shared
		p.Rank = rank
		all.Go(func() {
			output, err := p.run(t.Context())
			switch {
			case cfg.Fault.Kill && rank == cfg.Fault.Rank && exists(p.struckFile()):
			case err != nil:
				t.Errorf("rank %d: %v\n%s", rank, err, output)
			case !exists(p.playedFile()):
				t.Errorf("rank %d never reached its part\n%s", rank, output)
			case testing.Verbose():
				t.Logf("rank %d:\n%s", rank, output)
			}
		})
	}
	all.Wait()
	return exists(shared.struckFile())
}

func (p part) run(ctx context.Context) (output []byte, err error) {
	binary, err := os.Executable()
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(p)
	if err != nil {
		return nil, err
	}
	levels := strings.Split(p.Test, "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	// The child's own timeout comes first, since it prints where each goroutine is.
	ctx, cancel := context.WithTimeout(ctx, p.Timeout+2*overtime)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, "-test.v", "-test.run="+strings.Join(levels, "/"), fmt.Sprint("-test.timeout=", p.Timeout+overtime))
	// The race detector otherwise sleeps for a second at exit.
	cmd.Env = append(append(os.Environ(), p.Env...), partVariable+"="+string(encoded), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	output, err = cmd.CombinedOutput()
	// Indented, the child's verdicts are not taken for the parent's.
	return bytes.ReplaceAll(append([]byte("| "), bytes.TrimSpace(output)...), []byte("\n"), []byte("\n| ")), err
}

func dumpAndExit(test string) {
	debug.SetTraceback("all")
	panic(test + ": ranks are still running long after their context ended")
}
