package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/trace"
)

const logHeader = "Thread,Time,Action,Pointer,Size,Stream\n"

// tinyLog peaks at 1 GiB, which is enough for its limit to leave room for whole pages.
const tinyLog = logHeader + `1,00:00:00.000000,free,0x9000,64,0x0
1,00:00:00.000001,allocate,0x1000,536870912,0x0
1,00:00:00.000002,allocate,0x2000,1000,0x7
1,00:00:00.000003,free,0x2000,1000,0x0
1,00:00:00.000004,allocate,0x3000,536870912,0x0
1,00:00:00.000005,free,0x1000,536870912,0x0
`

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// runTiny runs the program on the host device, and returns its table and its rows by name.
func runTiny(t *testing.T, args ...string) (string, map[string]row, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "rows.json")
	var table strings.Builder
	runErr := run(append(args, "--device=host", "--scale=0.004", "--runs=3", "--no-builtin-traces", "--json", path), &table, io.Discard)
	var saved report
	if text, err := os.ReadFile(path); err != nil || json.Unmarshal(text, &saved) != nil {
		t.Fatalf("no JSON: %v; the run gave %v", err, runErr)
	}
	rows := map[string]row{}
	for _, r := range slices.Backward(saved.Rows) {
		rows[r.Name] = r
	}
	return table.String(), rows, runErr
}

func TestEverySectionRunsOnTheHost(t *testing.T) {
	testdev.NeedLinux(t, "the pools of pages that several sections measure")
	folder := t.TempDir()
	writeFile(t, filepath.Join(folder, "tiny.csv"), tinyLog)
	table, rows, err := runTiny(t, "--traces", folder, "--no-peers", "--baseline", must.Get(os.Executable()))
	if err != nil || !strings.Contains(table, "no GPU") {
		t.Fatalf("got %v and a table that should say that this is no GPU:\n%s", err, table)
	}
	ran := map[string]bool{}
	for _, r := range rows {
		ran[r.Section] = ran[r.Section] || r.Ours != nil
	}
	for name := range sections {
		if !ran[name] && name != "nccl" && !inTorchGroup(name) { // Those need a GPU, or stand-ins.
			t.Errorf("section %s measured nothing:\n%s", name, table)
		}
	}
	if r := rows["tiny, warm"]; r.Verdict != notMeasured || r.Peer != nil {
		t.Errorf("a row without its peer is %+v", r)
	}
	if r := rows["tiny, limit 1.02x peak live, on host"]; r.Verdict != met {
		t.Errorf("the replay under a limit is %+v", r)
	}
	if r := rows["tiny, peak reserved"]; r.Ours == nil || r.Ours.Value < 1024 {
		t.Errorf("1 GiB was live, but the table says:\n%s", table)
	}
}

func TestBaselineThatIsNoBenchmarkFailsItsRows(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tiny.csv")
	writeFile(t, path, tinyLog)
	table, rows, err := runTiny(t, "baseline", "--traces", path, "--baseline", path)
	if control := rows["tiny, control"]; err == nil || control.Peer == nil || control.Peer.Value <= 0 {
		t.Errorf("got %v and:\n%s", err, table)
	}
}

func TestBadTraceFailsAlone(t *testing.T) {
	folder := t.TempDir()
	writeFile(t, filepath.Join(folder, "bad.csv"), logHeader+"1,00:00:00.0,allocate,0x1,many,0x0\n")
	writeFile(t, filepath.Join(folder, "tiny.csv"), tinyLog)
	table, rows, err := runTiny(t, "traces", "--traces", folder)
	if err == nil || !strings.Contains(rows["bad"].Error, "line 2") || rows["tiny, warm"].Ours == nil {
		t.Errorf("got %v and:\n%s", err, table)
	}
}

func TestBadArguments(t *testing.T) {
	for arg, want := range map[string]string{"chum": `no section named "chum"; choose from`, "--runs=0": "at least 1", "--scale=NaN": "above 0"} {
		if err := run([]string{arg}, io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", arg, err, want)
		}
	}
}

func TestTraceWorkload(t *testing.T) {
	log, err := trace.Read(strings.NewReader(tinyLog))
	if err != nil {
		t.Fatal(err)
	}
	got, peakLive := traceWorkload(log)
	want := &workload{
		timed:    []op{{1 << 29, 0, 0}, {1000, 1, 1}, {free, 1, 1}, {1 << 29, 1, 0}, {free, 0, 0}},
		teardown: []op{{free, 1, 0}},
		slots:    2, streams: 2, steps: 5, unit: "ns/event",
	}
	if !reflect.DeepEqual(got, want) || peakLive != 1<<30 {
		t.Errorf("got %+v with peak %d, want %+v with peak 1 GiB", got, peakLive, want)
	}
}

func TestVerdicts(t *testing.T) {
	n := func(value float64) figure { return figure{Value: value} }
	broken := failed("x", errors.New("broken"))
	for i, c := range []struct {
		got     row
		verdict string
		ratio   float64
	}{
		{faster("", 8, n(10), n(80)), met, 8},
		{faster("", 8, n(10), n(75)), missed, 7.5},
		{faster("", 0, n(10), n(5)), "", 0.5},
		{faster("", 8, n(10), broken), notMeasured, 0},
		{within("", 1.5, n(15), n(10)), met, 1.5},
		{within("", 1.5, n(16), n(10)), missed, 1.6},
		{within("", 1.5, broken, n(10)), missed, 0},
		{atMost("", 0, n(0)), met, 0},
		{atMost("", 0, n(1)), missed, 0},
		{atMost("", 0, broken), missed, 0},
	} {
		if c.got.Verdict != c.verdict || c.got.Ratio != c.ratio {
			t.Errorf("case %d is %q at %v, want %q at %v", i, c.got.Verdict, c.got.Ratio, c.verdict, c.ratio)
		}
	}
}

func TestFailedPeerSaysWhyAndStartsAgain(t *testing.T) {
	if _, err := exec.LookPath("sh"); err != nil || runtime.GOOS == "windows" {
		t.Skip("needs a shell")
	}
	folder := t.TempDir()
	script, marker := filepath.Join(folder, "peer.sh"), filepath.Join(folder, "started")
	writeFile(t, script, fmt.Sprintf(`read request
if mkdir %q 2>/dev/null; then echo "no memory for $request" >&2; exit 1; fi
echo '{"peak_reserved":3145728,"nanoseconds":[9000,100,300,200]}'; while read rest; do :; done`, marker))
	p := &peer{path: "sh", ordinal: script}
	defer p.stop()
	w := churn(2, 10, 0)
	if err := p.replay(w, 3).time.err; err == nil || !strings.Contains(err.Error(), "no memory for replay") {
		t.Errorf("the first request gave %v", err)
	}
	if got := p.replay(w, 3); got.time.Value != 20 || got.peakReserved.Value != 3 {
		t.Errorf("the second request gave %+v, want 20 ns and 3 MiB", got)
	}
}
