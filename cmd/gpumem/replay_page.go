package main

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/trace"
)

// A replayWatcher gathers a page's content from one pass.
type replayWatcher struct {
	log          *trace.Trace
	capturePoint capturePoint

	timeline  *report.Timeline
	sizes     report.Sizes
	tallies   stackTallies
	live      map[uint64]int // the event that allocated each block, by pointer
	liveBytes int
	captured  bool
	accounts  report.Section[[]report.Account]
	maps      report.Section[[]report.Map]
}

// A capturePoint says when a page's map and call sites are taken: after the first event for which reached is true.
type capturePoint struct {
	name    string
	reached func(event, liveBytes int) bool
}

func peakOf(peakLive int) capturePoint {
	return capturePoint{"the peak", func(_, liveBytes int) bool { return liveBytes >= peakLive }}
}

func (c *replayCommand) replayPage(ctx context.Context, dev *gpumem.Device, log *trace.Trace, r replayReport) (*report.Page, error) {
	config := c.config(r.LimitBytes)
	w := newReplayWatcher(log, peakOf(r.PeakLiveBytes))
	if len(r.Refusals) > 0 {
		at, err := refusalPoint(ctx, dev, log, config, r.Refusals[0])
		if err != nil {
			return nil, err
		}
		w.capturePoint, w.maps.Note = at, "Nothing had been allocated."
	}
	if err := w.watch(ctx, dev, config); err != nil {
		return nil, err
	}
	page := w.page(dev, c.File)
	page.Notes, page.Figures, page.Failures = r.Notes, r.figures(), r.failures(log)
	if r.UnmatchedFrees > 0 {
		page.Notes = append(page.Notes, fmt.Sprintf("The log starts in mid-run. Blocks that it frees but does not allocate are left out: %d.", r.UnmatchedFrees))
	}
	return page, nil
}

func newReplayWatcher(log *trace.Trace, at capturePoint) *replayWatcher {
	w := &replayWatcher{
		log: log, capturePoint: at, timeline: report.OverEvents(log.Len()),
		live: map[uint64]int{},
	}
	w.maps.Note = "The trace allocates nothing."
	return w
}

// watchOnePass makes a pass of its own on a new allocator, so that no timed pass pays for the watching.
func watchOnePass(ctx context.Context, dev *gpumem.Device, log *trace.Trace, config trace.ReplayConfig, watch func(int, *gpumem.Allocator)) (*trace.Result, error) {
	config.WarmPasses, config.Watch = -1, watch
	return trace.Replay(ctx, dev, log, config)
}

func (w *replayWatcher) watch(ctx context.Context, dev *gpumem.Device, config trace.ReplayConfig) error {
	w.timeline.Limit = config.Allocator.Limit
	_, err := watchOnePass(ctx, dev, w.log, config, w.onEvent)
	return err
}

func (w *replayWatcher) page(dev *gpumem.Device, file string) *report.Page {
	page := &report.Page{
		Title: filepath.Base(file), Subject: "replay of " + formatName(w.log.Format), Device: dev.Info(),
		Notes: w.log.Notes, Accounts: w.accounts, Maps: w.maps, Sites: w.sites(), LiveLabel: "At " + w.capturePoint.name,
	}
	if file == "-" {
		page.Title = "Standard input"
	}
	page.Timelines.Note, page.Timelines.Content = "One pass on a new allocator. Where events share a column it shows their least and most, so no peak is lost.", []*report.Timeline{w.timeline}
	page.Sizes.Note, page.Sizes.Content = "Every allocation, as requested.", &w.sizes
	return page
}

func (w *replayWatcher) onEvent(index int, allocator *gpumem.Allocator) {
	if e := w.log.Event(index); e.Action == trace.Allocate {
		w.live[e.Pointer] = index
		w.liveBytes += e.Size
		w.sizes.Add(e.Size)
		w.tallies.of(e.Stack, index).Add(report.Tally{Count: 1, Bytes: e.Size})
	} else {
		w.liveBytes -= w.log.Event(w.live[e.Pointer]).Size
		delete(w.live, e.Pointer)
	}
	w.timeline.Add(float64(index), w.liveBytes, (*core.Allocator)(allocator).Reserved()) // Stats would visit every stream
	if w.captured || !w.capturePoint.reached(index, w.liveBytes) {
		return
	}
	w.captured = true
	stats := allocator.Stats()
	w.accounts.Note = "The replay's allocator at " + w.capturePoint.name + "."
	w.accounts.Content = []report.Account{{Name: stats.Name, Reserved: stats.Reserved, Limit: stats.Limit, Breakdown: stats.Breakdown}}
	for _, allocation := range w.live {
		e := w.log.Event(allocation)
		w.tallies.of(e.Stack, allocation).Live += e.Size
	}
	if segments, err := allocator.Segments(); err != nil {
		w.maps.Note = "Only the pool strategy has a map."
	} else {
		w.maps.Note = fmt.Sprintf("At %s, event %s. The pool is made of %s. In use includes rounding.", w.capturePoint.name, report.Count(index+1), stats.Path)
		w.maps.Content = []report.Map{{Segments: segments}}
	}
}

func (w *replayWatcher) sites() (section report.Section[*report.Sites]) {
	if !w.tallies.hasStacks {
		section.Note = "This trace has no call stacks. RMM logs and minimalloc files never do; a PyTorch snapshot does if it was recorded with them."
		return section
	}
	section.Note, section.Content = "By the bytes held at "+w.capturePoint.name+". Open a site for its heaviest stack.", &report.Sites{}
	for _, stack := range w.tallies.all {
		section.Content.Add(usersFrames(w.log.Event(stack.event).Stack), stack.Tally)
	}
	return section
}

func formatName(format string) string {
	return map[string]string{"rmm": "an RMM log", "pytorch": "a PyTorch snapshot", "minimalloc": "a minimalloc CSV"}[format]
}

func (r replayReport) figures() []report.Figure {
	passes, speed := "in one pass", fmt.Sprintf("%s pass, with checks", r.TimedPass)
	if r.WarmPasses > 0 {
		passes, speed = fmt.Sprintf("in %d passes", r.WarmPasses+1), "median warm pass"
	}
	reserved := passes
	if r.PeakLiveBytes > 0 {
		reserved = fmt.Sprintf("%.2f× %s", float64(r.PeakReservedBytes)/float64(r.PeakLiveBytes), passes)
	}
	streams := "on one stream"
	if r.Streams != 1 {
		streams = "on " + report.Count(r.Streams) + " streams"
	}
	figures := []report.Figure{
		{Label: "Peak in use", Value: bytesize.Format(r.PeakLiveBytes), Detail: "as requested"},
		{Label: "Peak reserved", Value: bytesize.Format(r.PeakReservedBytes), Detail: reserved},
		{Label: "Events", Value: report.Count(r.Events), Detail: streams},
		{Label: "Page moves", Value: report.Count(int(r.PageMoves)), Detail: passes},
		{Label: "Time per event", Value: fmt.Sprintf("%.0f ns", r.NsPerEvent), Detail: speed},
		limitFigure(r.LimitBytes, r.Strategy),
	}
	if limit := &figures[len(figures)-1]; r.Fit != nil && r.LimitBytes > 0 {
		limit.Label, limit.Value = "Smallest limit", fmt.Sprintf("%d MiB", r.LimitBytes/bytesize.MiB)
	}
	if r.Fit.need() != "" {
		figures[len(figures)-1].Detail = "without what was refused"
		needed := report.Figure{Label: "Needed limit", Value: fmt.Sprintf("%d MiB", r.Fit.NeededLimitBytes/bytesize.MiB), Detail: "with what was refused"}
		if r.Fit.NeededLimitBytes == 0 {
			needed.Value, needed.Detail = bytesize.Format(r.Fit.NeededAtLeastBytes), "at least; over the device"
		}
		figures = append(figures, needed)
	}
	return figures
}

func limitFigure(limit int, strategy string) report.Figure {
	figure := report.Figure{Label: "Limit", Value: "none", Detail: strategy + " strategy"}
	if limit > 0 {
		figure.Value = bytesize.Format(limit)
	}
	return figure
}
