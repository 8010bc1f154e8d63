package released

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/share"
)

// serve returns the socket of a new server, and the line that it printed with S for that.
func (r release) serve(t *testing.T, args ...string) (socket, line string) {
	socket = filepath.Join(t.TempDir(), "s")
	cmd := exec.CommandContext(t.Context(), r.command, append([]string{"serve", "--socket", socket}, args...)...)
	output := bufio.NewReader(must.Get(cmd.StdoutPipe()))
	must.Do(cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test's context has killed it.
	return socket, strings.Replace(must.Get(output.ReadString('\n')), socket, "S", 1)
}

var unsteady = regexp.MustCompile(`"seconds": .*|,\s+"generation": \d+`)

// says runs the command, and returns its output without the time and the generation.
func (r release) says(t *testing.T, args ...string) string {
	got := testdev.Run(t, r.command, args...)
	return unsteady.ReplaceAllString(got.Stdout+got.Stderr, "")
}

func (r release) pythonSays(t *testing.T, python string, args ...string) string {
	return r.runPython(t, python, append([]string{"testdata/client.py"}, args...)...)
}

func (r release) runPython(t *testing.T, python string, args ...string) string {
	got := testdev.Run(t, "env", append([]string{"PYTHONPATH=" + r.pythonPath, python, "-B"}, args...)...)
	if got.ExitCode != 0 {
		t.Errorf("%v: %+v", args, got)
	}
	return got.Stdout + got.Stderr
}

func wantAll(t *testing.T, got, released []string) {
	t.Helper()
	if len(released) < 20 {
		t.Fatalf("the release has only %q", released)
	}
	for _, line := range released {
		if !slices.Contains(got, line) {
			t.Errorf("released, and now gone: %s", line)
		}
	}
}

func wantIn(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestOldAndNewWorkTogether(t *testing.T) {
	old := buildOld(t)
	t.Setenv("GPUMEM_DEVICE", "host")
	current := release{testdev.Program(t, "cmd/gpumem"), filepath.Join(root, "python", "src")}
	one, two := testmodel.Write(filepath.Join(t.TempDir(), "lr=0.1"), 1, 1), testmodel.Write(t.TempDir(), 1, 2)

	oldServer, oldLine := old.serve(t, one)
	plain, line := current.serve(t, one)
	wantIn(t, line, oldLine)
	named, _ := current.serve(t, "a="+one)
	several, _ := current.serve(t, "a="+one, "b="+two)
	limited, _ := current.serve(t, "--limit", "2MiB", one, "b="+two)
	budgeted, _ := current.serve(t, "--budget", "8MiB", one)
	servingOne := []string{oldServer, plain, named, limited, budgeted}

	t.Run("Go", func(t *testing.T) {
		want := old.says(t, "attach", "--checksum", "--json", oldServer)
		wantIn(t, want, `"sha256"`)
		for _, socket := range servingOne {
			wantIn(t, old.says(t, "attach", "--checksum", "--json", socket), want)
			wantIn(t, current.says(t, "attach", "--wait", "--checksum", "--json", socket), want)
		}
		wantIn(t, old.says(t, "attach", several), `the models "a", "b"; name one`)
		wantIn(t, current.says(t, "attach", "--model", "a", oldServer), "older release")
		for _, command := range [][]string{{"status"}, {"reload"}, {"remove", "a"}, {"add", "b=" + two}} {
			wantIn(t, current.says(t, append(command, "--socket", oldServer)...), "older release")
		}

		r := testdev.NewRig(t)
		client := must.Get(share.Attach(r.Ctx, r.Dev, oldServer))
		if m := must.Get(client.TakeModel(r.Ctx)); len(m.Tensors) != 2 || m.Generation != 0 || m.Metadata["value"] != "1" {
			t.Errorf("the old server gave %+v", m)
		}
		_, err := client.WaitForNewer(r.Ctx, 0)
		r.Fails(err, errors.ErrUnsupported, "older release")
		_, err = share.Join(r.Ctx, r.Dev, oldServer, share.MemberConfig{})
		r.Fails(err, errors.ErrUnsupported, "older release, which keeps no budget")
		wantIn(t, old.says(t, "attach", "--checksum", "--json", oldServer), want)

		// The old client's model needs a member to fall asleep.
		member := must.Get(share.Join(r.Ctx, r.Dev, budgeted, share.MemberConfig{Name: "new", TurnSize: 8 << 20}))
		_, end, err := member.BeginTurn(r.Ctx)
		r.OK(err)
		r.Own(r.NewAllocator(gpumem.AllocatorConfig{Budget: member.Budget()}).Alloc(r.S, 8<<20))
		end()
		wantIn(t, old.says(t, "attach", "--checksum", "--json", budgeted), want)
		wantIn(t, current.says(t, "status", "--socket", budgeted), "asleep")

		afterAWait(t, current, limited, func() { wantIn(t, old.says(t, "attach", "--checksum", "--json", limited), want) })
	})

	t.Run("flags and fields", func(t *testing.T) {
		const record = "cmd/gpumem/testdata/released.txt" // which the command's own test holds it to
		lines := func(tree string) []string {
			return strings.Split(string(must.Get(os.ReadFile(filepath.Join(tree, record)))), "\n")
		}
		wantAll(t, lines(root), lines(oldSource(t)))
	})

	t.Run("Python's names", func(t *testing.T) {
		python := testdev.Python(t)
		wantAll(t, strings.Split(current.runPython(t, python, "testdata/names.py"), "\n"), strings.Split(old.runPython(t, python, "testdata/names.py"), "\n"))
	})

	t.Run("Python", func(t *testing.T) {
		python := testdev.Python(t, "numpy")
		const want = "['x', 'y'] [1] {'value': '1'}\n"
		wantIn(t, current.pythonSays(t, python, oldServer), want)
		wantIn(t, current.pythonSays(t, python, oldServer, "a"), "older release")
		wantIn(t, current.pythonSays(t, python, several, "b"), "['x', 'y'] [2] {'value': '2'}\n")
		wantIn(t, old.pythonSays(t, python, plain), want)
		wantIn(t, old.pythonSays(t, python, named), want)
		wantIn(t, old.pythonSays(t, python, budgeted), want)
		wantIn(t, old.pythonSays(t, python, several), `the models "a", "b"; name one`)
		afterAWait(t, current, limited, func() { wantIn(t, old.pythonSays(t, python, limited), want) })

		full, _ := current.serve(t, "--limit", "2MiB", "--max-wait", "0", "a="+one, "b="+two)
		holdB(t, full)
		wantIn(t, current.pythonSays(t, python, full, "a"), "OutOfMemoryError")
	})
}

func holdB(t *testing.T, socket string) *share.Client {
	client := must.Get(share.AttachWith(t.Context(), testdev.Open(t), socket, share.WithModel("b")))
	must.Get(client.TakeAll(t.Context()))
	return client
}

// afterAWait runs a client that has to wait for the room of the model b, for long enough to be sent empty frames.
func afterAWait(t *testing.T, current release, socket string, client func()) {
	holder := holdB(t, socket)
	var running sync.WaitGroup
	defer running.Wait()
	defer holder.Close()
	running.Go(client)
	testkit.Eventually(t, "the client waits", func() bool { return strings.Contains(current.says(t, "status", "--socket", socket), "waiting for") })
	time.Sleep(400 * time.Millisecond)
}
