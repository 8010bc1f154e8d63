package main

import (
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// runOnCPU runs PyTorch sections with tiny models, on the stand-ins of testdata/cpu.
func runOnCPU(t *testing.T, plant string, sections ...string) (rows []row, table string, err error) {
	t.Helper()
	if testdev.OnGPU {
		t.Skip("here the sections themselves can run")
	}
	python := testdev.Python(t, "torch", "safetensors", "numpy")
	t.Setenv("PYTHONPATH", must.Get(filepath.Abs("testdata/cpu")))
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	t.Setenv("PLANT", plant)
	var out strings.Builder
	b := &bench{options: must.Get(parseOptions(append(sections, "--scale=0.02", "--runs=1", "--python", python))), torchDevice: "cpu"}
	b.report = newReport(&out, "")
	defer b.dismissLineup()
	b.runSections(&out)
	err = b.report.finish()
	t.Log(out.String())
	return b.report.Rows, out.String(), err
}

func find(t *testing.T, rows []row, section, nameEnd string) row {
	t.Helper()
	at := slices.IndexFunc(rows, func(r row) bool { return r.Section == section && strings.HasSuffix(r.Name, nameEnd) })
	if at < 0 {
		t.Fatalf("%s has no row that ends in %q", section, nameEnd)
	}
	return rows[at]
}

const otherResults = "other results than PyTorch's"

func needModels(t *testing.T) {
	const probe = `from importlib.util import find_spec; assert find_spec("transformers") and find_spec("torchvision")`
	if exec.Command("python3", "-c", probe).Run() != nil {
		t.Skip("the models need transformers and torchvision")
	}
}

func TestEveryTorchSectionRunsOnTheCPU(t *testing.T) {
	needModels(t)
	rows, _, err := runOnCPU(t, "", "torch")
	if err != nil {
		t.Fatal(err)
	}
	for name := range sections {
		if inTorchGroup(name) && name != "torch-empty" && find(t, rows, name, otherResults).Verdict != met {
			t.Errorf("%s does not repeat its results", name)
		}
	}
	if r := find(t, rows, limitSection, "peak live"); r.Peer == nil || r.Peer.Who != torchExpandable.name {
		t.Errorf("one mode of PyTorch ran out of memory, and the other's row is %+v", r)
	}
}

func TestPlantedFaultsShowInTheirRows(t *testing.T) {
	needModels(t)
	rows, _, _ := runOnCPU(t, "other results", "torch-bert")
	if r := find(t, rows, "torch-bert", otherResults); r.Verdict != missed || r.Error != "" {
		t.Errorf("other weights gave %+v", r)
	}
	rows, _, _ = runOnCPU(t, "hidden memory", "torch-server")
	own, driver := find(t, rows, "torch-server", "peak reserved"), find(t, rows, "torch-server", "driver's count")
	if own.Verdict != met || driver.Verdict != missed {
		t.Errorf("an allocator that understates its memory gave %+v and %+v", own, driver)
	}
}

// Without transformers, the first section fails for that reason instead.
func TestFailedTorchSectionCostsOnlyItsOwnRows(t *testing.T) {
	rows, table, err := runOnCPU(t, "crash in graphs", "torch-graphs", "torch-empty", "torch-load")
	if err == nil || !strings.Contains(table, "the capture broke") && !strings.Contains(table, "No module named 'transformers'") {
		t.Errorf("got %v, and the table lacks the reason", err)
	}
	if r := find(t, rows, "torch-empty", "its release"); r.Ratio == 0 {
		t.Errorf("the next section gave %+v", r)
	}
	if r := find(t, rows, "torch-load", otherResults); r.Verdict != met {
		t.Errorf("the last section gave %+v", r)
	}
}

func TestPyTorchIsNeverMeasuredAgainstItself(t *testing.T) {
	rows, table, err := runOnCPU(t, "no effect", "torch-empty")
	if err == nil || len(rows) != 1 || !strings.Contains(table, "using the default allocator") || !strings.Contains(table, "$GPUMEM_LIBRARY") {
		t.Errorf("got %v and %+v", err, rows)
	}
}

func TestResultsAreComparedWherePyTorchRepeatsThem(t *testing.T) {
	passes := func(results string) *record {
		r := &record{contestant: &contestant{}}
		if results == "" {
			r.err = errPeerOutOfMemory
		}
		for _, hash := range results {
			r.turns = append(r.turns, reply{Results: string(hash)})
		}
		return r
	}
	for _, c := range [][4]string{
		{"ab", "ab", "ab", met},
		{"ax", "ab", "ab", missed},
		{"ax", "ab", "ac", met},
		{"xy", "ab", "cd", notMeasured},
		{"ab", "", "ab", met},
		{"xy", "", "ab", notMeasured},
		{"ab", "", "", notMeasured},
	} {
		if r := resultsRow("", outcome{passes(c[0]), passes(c[1]), passes(c[2])}); r.Verdict != c[3] {
			t.Errorf("%q gave %+v", c, r)
		}
	}
}

func TestTimesComeFromTheMiddleRound(t *testing.T) {
	took := func(times ...float64) *record {
		r := &record{contestant: &contestant{}}
		for _, time := range times {
			r.turns = append(r.turns, reply{Nanoseconds: time})
		}
		return r
	}
	ours, peer := took(9000, 100, 204, 450), took(1, 100, 200, 300)
	if r := timeRow(within, "", 1.01, ours, peer, timeUnit{"ns", 1}); r.Ratio != 1.02 || r.Verdict != missed || !strings.Contains(r.Note, "1x to 1.5x") {
		t.Errorf("got %+v", r)
	}
	peer.err = errors.New("broken")
	if r := timeRow(within, "", 1.01, ours, peer, timeUnit{"ns", 1}); r.Verdict != notMeasured || r.Ours.Value != 204 {
		t.Errorf("a broken peer gave %+v", r)
	}
}
