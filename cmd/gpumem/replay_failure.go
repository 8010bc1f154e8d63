package main

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/trace"
)

// writeFailurePage draws a trace that ran out of memory, as far as one pass gets.
func (c *replayCommand) writeFailurePage(ctx context.Context, dev *gpumem.Device, log *trace.Trace, failure error) error {
	allocator := gpumem.AllocatorConfig{Strategy: strategies[c.Strategy], Limit: int(c.Limit)}
	done := 0
	count := func(event int, _ *gpumem.Allocator) { done = event + 1 }
	result, err := trace.Replay(ctx, dev, log, trace.ReplayConfig{Allocator: allocator, WarmPasses: -1, Watch: count})

	var w *replayWatcher
	var extent string
	switch {
	case err == nil:
		w = newReplayWatcher(log, peakOf(result.PeakLive))
		extent = "The page shows a single pass without checks, which did fit."
	case errors.Is(err, gpumem.ErrOutOfMemory):
		start := *log
		start.Events = log.Events[:done]
		w = newReplayWatcher(&start, capturePoint{"the failure", func(event, _ int) bool { return event == done-1 }})
		w.maps.Note = "Nothing had been allocated."
		extent = "The page shows the events before the refused request: " + report.Count(done) + " of " + report.Count(len(log.Events)) + "."
	default:
		return c.errPage(err)
	}
	if err := w.watch(ctx, dev, allocator); err != nil {
		return c.errPage(err)
	}
	page := w.page(dev, c.File)
	page.Notes = append([]string{extent}, page.Notes...)
	page.Failures.Note, page.Failures.Content = "The replay stopped here.", []report.Failure{describeFailure(log, done, failure, err != nil)}
	if oom, ok := errors.AsType[*gpumem.OutOfMemoryError](err); ok { // The refused request may have made the pool give some back.
		page.Accounts.Note = "The replay's allocator at the failure."
		page.Accounts.Content = []report.Account{{Name: oom.Allocator, Reserved: oom.Reserved, Limit: oom.Limit, Breakdown: oom.Breakdown}}
	}
	page.Figures = []report.Figure{
		{Label: "Result", Value: "Out of memory", Detail: "the replay did not finish"},
		limitFigure(int(c.Limit), c.Strategy),
	}
	return c.writePage(ctx, page)
}

// describeFailure takes the number of events that a pass got through, and whether that pass failed too.
func describeFailure(log *trace.Trace, done int, failure error, stopped bool) report.Failure {
	f := report.Failure{When: "another pass", Where: "replay", Text: failure.Error()}
	if oom, ok := errors.AsType[*gpumem.OutOfMemoryError](failure); ok {
		f.Size, f.Hit = oom.Requested, report.Hit(oom)
	}
	allocates := func(e trace.Event) bool { return e.Action == trace.Allocate && e.Size > 0 }
	if next := slices.IndexFunc(log.Events[done:], allocates); stopped && next >= 0 {
		f.When, f.Stack = "event "+report.Count(done+next+1), usersFrames(log.Events[done+next].Stack)
	}
	return f
}
