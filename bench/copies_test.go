package main

import (
	"errors"
	"io"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// The stand-in's times mean nothing. It lets the parts run that the host device leaves out.
func TestRowsAndEnginesMeasureTheirPeers(t *testing.T) {
	dev := testdev.OpenNamed(t, "cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	b := &bench{options: options{Runs: 1, Scale: 0.004, Peers: true}, dev: dev, report: newReport(io.Discard, "")}
	if err := errors.Join(benchRows(b), benchEngines(b), b.report.finish()); err != nil {
		t.Fatal(err, b.report.Rows)
	}
	compared := 0
	for _, r := range b.report.Rows {
		if r.Ours != nil && r.Peer != nil {
			compared++
		}
	}
	if compared != 4 {
		t.Errorf("%d rows have both figures, want 4: %+v", compared, b.report.Rows)
	}
}
