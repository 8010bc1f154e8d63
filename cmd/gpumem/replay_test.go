package main

import (
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/trace"
)

// tinySnapshot allocates 3 MiB on device 1, from a function with a hostile name.
const tinySnapshot = "\x80\x04(\x8c\x0ddevice_traces(]((\x8c\x06action\x8c\x05alloc\x8c\x04addrK\x01\x8c\x04sizeJ\x00\x00\x30\x00" +
	"\x8c\x06frames((\x8c\x04name\x8c\x0b<img src=x>\x8c\x08filename\x8c\x06a/m.py\x8c\x04lineK\x07dldlld."

func writeTrace(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "trace")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestReplayFit(t *testing.T) {
	problem := writeTrace(t, "id,lower,upper,size\na,0,2,3145728\nb,1,3,2097152\nc,3,4,4194304")
	got := callJSON[replayReport](t, "replay", "--fit", problem)
	if got.Format != "minimalloc" || got.LimitBytes != 6<<20 || got.Fit.LimitBytes != 6<<20 || got.Fit.FailingLimitBytes != 4<<20 {
		t.Errorf("got %+v with %+v", got, got.Fit)
	}
	if _, text, _ := call(t, "replay", "--fit", problem); !strings.Contains(text, "smallest limit 6MiB (6.0 MiB); 4MiB runs out of memory") {
		t.Errorf("got %s", text)
	}
}

func TestReplayRefusals(t *testing.T) {
	snapshot := writeTrace(t, tinySnapshot)
	for want, flags := range map[string][]string{
		"can't be used together": {"--fit", "--limit", "1GiB"},
		"it has devices [1]":     {"--snapshot-device", "0"},
		"the trace itself":       {"--html", snapshot},
		"it is a folder":         {"--html", t.TempDir()},
		"write the page to":      {"--html", filepath.Join(t.TempDir(), "missing", "page.html")},
	} {
		if status, out, said := call(t, append([]string{"replay", snapshot}, flags...)...); status == 0 || out != "" || !strings.Contains(said, want) {
			t.Errorf("%q: status %d, %q and %q", flags, status, out, said)
		}
	}
}

func replayToPage(t *testing.T, args ...string) (path, html string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "page.html")
	callJSON[replayReport](t, append([]string{"replay", "--html", path}, args...)...)
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return path, string(content)
}

func TestReplayPage(t *testing.T) {
	log := writeLog(t, "allocate,a,1048576,0", "free,c,1,0", "allocate,b,4194304,0", "free,a,0,0", "free,b,0,0")
	for _, c := range []struct{ args, want []string }{
		{[]string{log}, []string{"Peak in use <b>5.0 MiB", "up to 6.0 MiB", "event 3.", "5.0 MiB in 2 blocks", "no call stacks", "left out: 1."}},
		{[]string{log, "--fit"}, []string{"Smallest limit", "Limit <b>6.0 MiB"}},
		{[]string{log, "--strategy", "direct"}, []string{"Only the pool strategy has a map"}},
		{[]string{writeLog(t)}, []string{"allocates nothing"}},
		{[]string{writeTrace(t, tinySnapshot)}, []string{"a PyTorch snapshot", "<code>&lt;img src=x&gt;</code> <span>m.py:7"}},
	} {
		_, html := replayToPage(t, c.args...)
		for _, want := range c.want {
			if !strings.Contains(html, want) {
				t.Errorf("%q: the page lacks %q", c.args, want)
			}
		}
	}
}

func TestReplayPageInChromium(t *testing.T) {
	path, _ := replayToPage(t, "--device", "host", writeTrace(t, tinySnapshot))
	view := testkit.Browse(t, (&url.URL{Scheme: "file", Path: filepath.ToSlash(path)}).String(), false)
	if painted := view.Pixels(0x2563c9); painted < 10_000 || len(view.Console) > 0 || strings.Contains(view.DOM, "<img") || !strings.Contains(view.DOM, "not a GPU") {
		t.Errorf("%d pixels in use, console %q, in\n%s", painted, view.Console, view.DOM)
	}
}

func TestReplayPageWhenOutOfMemory(t *testing.T) {
	log := writeLog(t, "allocate,a,1048576,0", "allocate,b,3145728,0", "free,b,0,0", "allocate,c,8388608,0")
	for _, c := range []struct {
		log  string
		want []string
	}{
		{log, []string{"3 of 4.", "At the failure, event 3.", "1.0 MiB in 1 block", "Peak in use <b>4.0 MiB"}},
		{writeLog(t, "allocate,a,8388608,0"), []string{"0 of 1.", "Nothing had been allocated"}},
	} {
		path := filepath.Join(t.TempDir(), "page.html")
		status, out, said := call(t, "replay", "--limit", "6MiB", "--html", path, c.log)
		html, err := os.ReadFile(path)
		if status != 1 || out != "" || strings.Count(said, "out of memory") != 1 || err != nil {
			t.Fatalf("status %d, %q, %q and %v", status, out, said, err)
		}
		for _, want := range append(c.want, "alloc 8.0 MiB", "out of memory") {
			if !strings.Contains(string(html), want) {
				t.Errorf("the page lacks %q", want)
			}
		}
	}
}

func TestSitesStartInTheUsersCode(t *testing.T) {
	var got []string
	for _, f := range usersFrames(&trace.Stack{Frames: []trace.Frame{
		{Function: "at::native::add", File: "??"}, {Function: "linear", File: "/env/site-packages/torch/nn/linear.py"},
		{Function: "forward", File: "model.py"}, {Function: "PyEval"}, {Function: "_call", File: "/env/site-packages/torch/nn/module.py"},
	}}) {
		got = append(got, f.Function)
	}
	if !slices.Equal(got, []string{"forward", "_call"}) {
		t.Errorf("got %q", got)
	}
}

func TestSharedStreamsAreNoted(t *testing.T) {
	log := writeLog(t, "allocate,a,8,1", "allocate,b,8,2", "free,a,8,3")
	const note = "3 streams share 2"
	for bound, shared := range map[string]bool{"0": false, "2": true, "3": false} {
		_, text, _ := call(t, "replay", "--max-streams", bound, log)
		_, html := replayToPage(t, "--max-streams", bound, log)
		if strings.Contains(text, note) != shared || strings.Contains(html, note) != shared || !strings.Contains(text, "streams        3") {
			t.Errorf("at most %s: got\n%s", bound, text)
		}
	}
	_, _, said := call(t, "replay", "--max-streams", "1", "--limit", "2MiB", writeLog(t, "allocate,a,8,1", "allocate,b,4194304,2"))
	wantAll(t, said, "2 streams sharing 1", "out of memory")
	if status, _, said := call(t, "replay", "--max-streams=-1", log); status == 0 || !strings.Contains(said, "0 or more") {
		t.Errorf("a negative bound: status %d, %q", status, said)
	}
}
