package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func call(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	return run(t.Context(), args, &out, &errs), out.String(), errs.String()
}

func callJSON[T any](t *testing.T, args ...string) (report T) {
	t.Helper()
	status, stdout, stderr := call(t, append(args, "--json")...)
	if err := json.Unmarshal([]byte(stdout), &report); status != 0 || err != nil {
		t.Fatalf("%v: status %d, %v\n%s", args, status, err, stderr)
	}
	return report
}

func writeLog(t *testing.T, rows ...string) string {
	path := filepath.Join(t.TempDir(), "log.csv")
	if err := os.WriteFile(path, []byte("Action,Pointer,Size,Stream\n"+strings.Join(rows, "\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestStatusAndMessage(t *testing.T) {
	log := writeLog(t, "free,0xb,1,0", "allocate,0xa,20971520,0")
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{[]string{"--version"}, 0, "gpumem "},
		{[]string{"replay", "--help"}, 0, "$GPUMEM_DEVICE"},
		{[]string{"info"}, 0, "host: "},
		{[]string{"replay", log}, 0, "peak live      20.0 MiB"},
		{[]string{"replay", log, "--verify"}, 0, "1 (frees of blocks that the log does not allocate"},
		{[]string{"replay", writeLog(t)}, 0, "events         0"},
		{nil, 2, "expected one of"},
		{[]string{"replay"}, 2, "<file>"},
		{[]string{"replay", log, "--strategy", "best"}, 2, `"direct"`},
		{[]string{"replay", log, "--limit", "lots"}, 2, "not a size"},
		{[]string{"replay", log, "--limit=-1"}, 2, "negative"},
		{[]string{"replay", log, "--limit", "8MiB", "--json"}, 1, "out of memory"},
		{[]string{"replay", log, "--device", "cuda:99"}, 1, "cuda:99"},
		{[]string{"replay", "gone\x1b[2J.csv"}, 1, `gone\x1b[2J.csv`},
		{[]string{"replay", writeLog(t, "allocate,0xa,many,0")}, 1, `log.csv: line 2: Size "many"`},
	} {
		status, said, silent := call(t, c.args...)
		if c.status != 0 {
			said, silent = silent, said
		}
		if status != c.status || !strings.Contains(said, c.want) || silent != "" {
			t.Errorf("%q: status %d, %q and %q; want %d and %q", c.args, status, said, silent, c.status, c.want)
		}
	}
}

func TestReplayJSON(t *testing.T) {
	device := testdev.Open(t).Info().Name
	log := writeLog(t, "allocate,0xa,1000,0", "allocate,0xb,24,0x1", "free,0xa,1000,0x1")
	for strategy := range strategies {
		for pass, flag := range map[string]string{"warm": "--verify=false", "cold": "--verify"} {
			got := callJSON[map[string]any](t, "replay", log, flag, "--strategy", strategy, "--limit", "1GiB")
			for key, want := range map[string]any{
				"device": device, "strategy": strategy, "events": 3.0, "streams": 2.0, "peak_live_bytes": 1024.0,
				"page_moves": 0.0, "limit_bytes": 0x1p30, "timed_pass": pass, "verified": pass == "cold",
			} {
				if got[key] != want {
					t.Errorf("%s %s: %s is %v, want %v", strategy, flag, key, got[key], want)
				}
			}
			if _, timed := got["ns_per_event"].(float64); !timed || got["peak_reserved_bytes"].(float64) < 1024 {
				t.Errorf("%s %s: got %v", strategy, flag, got)
			}
		}
	}
}

func raceDetectorIsOn() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func TestRecordedTracesFitInTwoPercentMore(t *testing.T) {
	testdev.NeedLinux(t, "pools that move pages")
	t.Parallel()
	for _, c := range []struct {
		name             string
		events, peakLive int
	}{
		{"resnet_train", 28351, 10782814000},
		{"gpt2_train", 85006, 23059779076},
		{"llama_serve", 167230, 7144774138},
		{"bert_serve", 141487, 3360897794},
	} {
		t.Run(c.name, func(t *testing.T) {
			if (testing.Short() || raceDetectorIsOn()) && c.events > 50000 {
				t.Skip("a long trace")
			}
			path, limit := filepath.Join("..", "..", "bench", "traces", c.name+".csv.gz"), c.peakLive*102/100
			got := callJSON[replayReport](t, "replay", "--verify", "--limit", fmt.Sprint(limit), path)
			if got.Events != c.events || got.PeakLiveBytes != c.peakLive || got.PeakReservedBytes < c.peakLive || got.PeakReservedBytes > limit {
				t.Errorf("got %+v", got)
			}
		})
	}
}

func TestInfoListsEveryFeature(t *testing.T) {
	dev := testdev.Open(t)
	for _, device := range callJSON[infoReport](t, "info").Devices {
		if device.Name != dev.Info().Name {
			continue
		}
		if device.MemoryBytes != dev.Info().Memory || device.AvailableBytes <= 0 || len(device.Features) != len(driver.Features()) {
			t.Errorf("got %+v", device)
		}
		for _, f := range device.Features {
			if f.Available != (dev.Require(gpumem.Feature(f.Name)) == nil) || f.Available != (f.Reason == "") {
				t.Errorf("got %+v", f)
			}
		}
		return
	}
	t.Errorf("%s is not listed", dev.Info().Name)
}

func TestInfoExplainsMissingFeatures(t *testing.T) {
	device := deviceReport{Name: "cuda:0", Model: "Test\a", MemoryBytes: 2048, AvailableBytes: 1024, Features: []featureReport{
		describeFeature("one", nil),
		describeFeature("two", &gpumem.UnsupportedError{Reason: "old driver", Fix: "update it"}),
		describeFeature("three", errors.New("device lost")),
	}}
	const want = `cuda:0: Test\a
  memory  2.0 KiB, of which 1.0 KiB is free
  one     available
  two     not available: old driver
          fix: update it
  three   not available: device lost
`
	if got := device.String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
