package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestFitSaysWhatARefusedProgramNeeded(t *testing.T) {
	log := writeLog(t, "allocate,0x1000,6291456,0", "allocate failure,(nil),6291456,0")
	got := callJSON[replayReport](t, "replay", "--fit", log)
	want := []refusalReport{{Event: 2, Line: 3, SizeBytes: 6 << 20, LiveBytes: 6 << 20, LiveBlocks: 1}}
	if got.Fit.NeededLimitBytes != 12<<20 || got.Fit.LimitBytes != 6<<20 || got.RefusedRequests != 1 || !slices.Equal(got.Refusals, want) {
		t.Errorf("got %+v with %+v", got, got.Fit)
	}
	_, text, _ := call(t, "replay", "--fit", log)
	if wantAll(t, text, "6.0 MiB at line 3, with 6.0 MiB live in 1 block", "needed limit   12MiB"); strings.Contains(text, "smallest limit") {
		t.Errorf("it recommends the limit that failed:\n%s", text)
	}
}

func TestFitOfARefusalThatNoDeviceGrants(t *testing.T) {
	log := writeLog(t, "allocate,a,1024,0", "allocate failure,0,9223372036854775807,0")
	_, text, said := call(t, "replay", "--fit", log)
	wantAll(t, text+said, "needed limit   at least 8.0 EiB", "does not fit this device")
}

func TestOnlyTheWorstRefusalsAreListed(t *testing.T) {
	rows := append(slices.Repeat([]string{"allocate failure,0,100,0"}, 50), "allocate failure,0,900,0", "allocate failure,0,100,0")
	_, text, _ := call(t, "replay", writeLog(t, rows...))
	wantAll(t, text, "900 B at line 52, with 0 B live in 0 blocks\nrefused        100 B at line 53", "47 more")
}

func TestTheLastOfManyRefusalsCounts(t *testing.T) {
	rows := append(slices.Repeat([]string{"allocate failure,0,100,0"}, 70_000), "allocate failure,0,3145728,0")
	got := callJSON[replayReport](t, "replay", "--fit", writeLog(t, rows...))
	if got.RefusedRequests != len(rows) || got.Refusals[0].Event != len(rows) || got.Fit.NeededLimitBytes < 3<<20 {
		t.Errorf("got %+v with %+v", got, got.Fit)
	}
}

func TestPageOfAFailedReplayHasTheLogsRefusals(t *testing.T) {
	log := writeLog(t, "allocate,a,1048576,0", "allocate failure,0,3145728,0", "allocate,b,8388608,0", "allocate failure,0,5242880,0")
	path := filepath.Join(t.TempDir(), "page.html")
	if status, _, said := call(t, "replay", "--limit", "6MiB", "--html", path, log); status != 1 {
		t.Fatalf("status %d: %s", status, said)
	}
	wantAll(t, string(must.Get(os.ReadFile(path))), "<td>event 3</td>", "alloc 8.0 MiB", "was refused 2 requests",
		"<td>line 3</td>", "It had 1.0 MiB live in 1 block, so it needed at least 4.0 MiB",
		"<td>line 5</td>", "It had 9.0 MiB live in 2 blocks, so it needed at least 14.0 MiB")
}

func TestPageShowsTheMomentOfARefusal(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	log := writeLog(t, "allocate,a,8388608,0", "free,a,0,0", "allocate,b,2097052,0", "free,c,1,0", "allocate failure,0,10485760,0", "free,b,0,0")
	_, html := replayToPage(t, "--fit", log)
	wantAll(t, html, "<td>line 6</td>", "It had 2.0 MiB live in 1 block", "At the refusal, event 3.", "2.0 MiB in 1 block",
		`<td class="number">100 B</td>`, "Needed limit", "would have needed 12MiB")
}
