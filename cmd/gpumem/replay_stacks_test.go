package main

import (
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/trace"
)

func TestTalliesOutliveTheirStacks(t *testing.T) {
	const depth = 1024
	const events = 3 * mostHeldFrames / depth
	var tallies stackTallies
	for event := range events {
		stack := &trace.Stack{Frames: make([]trace.Frame, depth)}
		stack.Frames[depth-1].Line = event % 2
		tallies.of(stack, event).Count++
	}
	half := report.Tally{Count: events / 2}
	if !slices.Equal(tallies.all, []stackTally{{half, 0}, {half, 1}}) || len(tallies.held) > mostHeldFrames/depth+1 {
		t.Errorf("got %+v, holding %d stacks", tallies.all, len(tallies.held))
	}
}
