package main

import (
	"slices"
	"strings"
	"testing"
)

func TestBench(t *testing.T) {
	defer func(size int) { benchLargest = size }(benchLargest)
	benchLargest = 4 << 20
	report := callJSON[benchReport](t, "bench")
	var names []string
	for _, result := range report.Results {
		names = append(names, result.Name)
		if onGPU := report.Device != "host"; result.Nanos <= 0 || (result.DriverNanos > 0) != onGPU {
			t.Errorf("on %s, a result is %+v", report.Device, result)
		}
	}
	for _, name := range []string{"allocate and free", "pin", "upload", "download", "upload from pinned"} {
		if !slices.Contains(names, name) {
			t.Errorf("%q is not among %q", name, names)
		}
	}
	if status, _, stderr := call(t, "bench", "--device", "cuda:99"); status != 1 || !strings.Contains(stderr, "cuda:99") {
		t.Errorf("a missing device gave status %d and %q", status, stderr)
	}
}

func TestBenchTable(t *testing.T) {
	report := benchReport{Results: []benchResult{{Name: "upload", Bytes: 4e6, Nanos: 1e5, DriverCall: "cuCopy", DriverNanos: 5e5}}}
	for _, want := range []string{"0.1 ms (40.0 GB/s)", "0.5 ms (8.0 GB/s)", "5.00x", "cuCopy"} {
		if !strings.Contains(report.String(), want) {
			t.Errorf("no %q in\n%v", want, &report)
		}
	}
}
