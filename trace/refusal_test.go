package trace_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/trace"
)

func TestRefusalsAreListedAndCanBeGranted(t *testing.T) {
	dev := testdev.Open(t)
	row := func(action, pointer string, size int) string { return fmt.Sprintf("%s,%s,%d,7", action, pointer, size) }
	log := parse(t, row("allocate failure", "0", 2*mib), row("allocate", "a", 6*mib), row("free", "c", mib), row("allocate", "b", 2*mib),
		row("allocate failure", "0", 4*mib), row("allocate failure", "0", 0), row("free", "a", 0), row("allocate failure", "0", 6*mib))
	want := []trace.Refusal{
		{Event: 0, Size: 2 * mib}, {Event: 4, Size: 4 * mib, Live: 8 * mib, Blocks: 2},
		{Event: 5, Live: 8 * mib, Blocks: 2}, {Event: 7, Size: 6 * mib, Live: 2 * mib, Blocks: 1},
	}
	for grant, peak := range map[bool]int{false: 8 * mib, true: 12 * mib} {
		result := must.Get(trace.Replay(t.Context(), dev, log, trace.ReplayConfig{GrantRefusals: grant, Verify: true}))
		if result.PeakLive != peak || result.Stats.InUse != 0 {
			t.Errorf("granting %t: got %+v", grant, result)
		}
	}
	if got := slices.Collect(log.Refusals()); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
	for _, broken := range []*trace.Trace{nil, {Events: []trace.Event{{Action: trace.AllocateFailure, Size: -1}}}} {
		if got := slices.Collect(broken.Refusals()); got != nil {
			t.Errorf("a broken trace has %+v", got)
		}
	}
	only := parse(t, row("allocate failure", "0", 4*mib))
	if fit := must.Get(trace.Fit(t.Context(), dev, only, trace.ReplayConfig{GrantRefusals: true, WarmPasses: 1})); fit.Stats.Limit != 4*mib {
		t.Errorf("a lone refusal needs %d", fit.Stats.Limit)
	}
}
