package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/trace"
)

// writeFailurePage draws a trace that ran out of memory, as far as one pass gets.
func (c *replayCommand) writeFailurePage(ctx context.Context, dev *gpumem.Device, log *trace.Trace, failure error) error {
	config := c.config(int(c.Limit))
	done := 0
	count := func(event int, _ *gpumem.Allocator) { done = event + 1 }
	result, err := watchOnePass(ctx, dev, log, config, count)

	var w *replayWatcher
	var extent string
	switch {
	case err == nil:
		w = newReplayWatcher(log, peakOf(result.PeakLive))
		extent = "The page shows a single pass without checks, which did fit."
	case errors.Is(err, gpumem.ErrOutOfMemory):
		w = newReplayWatcher(log, capturePoint{"the failure", func(event, _ int) bool { return event == done-1 }})
		w.timeline = report.OverEvents(done)
		w.maps.Note = "Nothing had been allocated."
		extent = "The page shows the events before the refused request: " + report.Count(done) + " of " + report.Count(log.Len()) + "."
	default:
		return c.errPage(err)
	}
	if err := w.watch(ctx, dev, config); err != nil && !errors.Is(err, gpumem.ErrOutOfMemory) {
		return c.errPage(err)
	}
	page := w.page(dev, c.File)
	page.Notes = append([]string{extent}, page.Notes...)
	page.Failures.Note, page.Failures.Content = "The replay stopped here.", []report.Failure{describeFailure(log, done, failure, err != nil)}
	if worst, count := worstRefusals(log); count > 0 {
		page.Failures.Note = "The replay stopped at the first of these. " + refusalsNote(count)
		if count > 1 {
			page.Failures.Note += " Those that needed the most come first."
		}
		page.Failures.Content = append(page.Failures.Content, describeRefusals(log, worst)...)
	}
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
	for next := done; stopped && next < log.Len(); next++ {
		if e := log.Event(next); e.Action == trace.Allocate && e.Size > 0 {
			f.When, f.Stack = "event "+report.Count(next+1), usersFrames(e.Stack)
			break
		}
	}
	return f
}
