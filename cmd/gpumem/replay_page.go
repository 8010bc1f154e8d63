package main

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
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
	tallies   map[*trace.Stack]*report.Tally
	stacks    []*trace.Stack         // in order of appearance, so that the page is repeatable
	live      map[uint64]trace.Event // the allocations, by pointer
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

func replayPage(ctx context.Context, dev *gpumem.Device, log *trace.Trace, file string, r replayReport) (*report.Page, error) {
	allocator := gpumem.AllocatorConfig{Strategy: strategies[r.Strategy], Limit: r.LimitBytes}
	w := newReplayWatcher(log, peakOf(r.PeakLiveBytes))
	if len(r.Refusals) > 0 {
		at, err := refusalPoint(ctx, dev, log, allocator, r.Refusals[0])
		if err != nil {
			return nil, err
		}
		w.capturePoint, w.maps.Note = at, "Nothing had been allocated."
	}
	if err := w.watch(ctx, dev, allocator); err != nil {
		return nil, err
	}
	page := w.page(dev, file)
	page.Figures, page.Failures = r.figures(), r.failures(log)
	if r.UnmatchedFrees > 0 {
		page.Notes = append(page.Notes, fmt.Sprintf("The log starts in mid-run. Blocks that it frees but does not allocate are left out: %d.", r.UnmatchedFrees))
	}
	return page, nil
}

func newReplayWatcher(log *trace.Trace, at capturePoint) *replayWatcher {
	w := &replayWatcher{
		log: log, capturePoint: at, timeline: report.OverEvents(log.Len()),
		tallies: map[*trace.Stack]*report.Tally{}, live: map[uint64]trace.Event{},
	}
	w.maps.Note = "The trace allocates nothing."
	return w
}

// watch makes a pass of its own on a new allocator, so that no timed pass pays for the watching.
func (w *replayWatcher) watch(ctx context.Context, dev *gpumem.Device, allocator gpumem.AllocatorConfig) error {
	w.timeline.Limit = allocator.Limit
	_, err := trace.Replay(ctx, dev, w.log, trace.ReplayConfig{Allocator: allocator, WarmPasses: -1, Watch: w.onEvent})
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
		w.live[e.Pointer] = e
		w.liveBytes += e.Size
		w.sizes.Add(e.Size)
		if w.tallies[e.Stack] == nil {
			w.tallies[e.Stack], w.stacks = &report.Tally{}, append(w.stacks, e.Stack)
		}
		w.tallies[e.Stack].Add(report.Tally{Count: 1, Bytes: e.Size})
	} else {
		w.liveBytes -= w.live[e.Pointer].Size
		delete(w.live, e.Pointer)
	}
	stats := allocator.Stats()
	w.timeline.Add(float64(index), w.liveBytes, stats.Reserved)
	if w.captured || !w.capturePoint.reached(index, w.liveBytes) {
		return
	}
	w.captured = true
	w.accounts.Note = "The replay's allocator at " + w.capturePoint.name + "."
	w.accounts.Content = []report.Account{{Name: stats.Name, Reserved: stats.Reserved, Limit: stats.Limit, Breakdown: stats.Breakdown}}
	for _, e := range w.live {
		w.tallies[e.Stack].Live += e.Size
	}
	if segments, err := allocator.Segments(); err != nil {
		w.maps.Note = "Only the pool strategy has a map."
	} else {
		w.maps.Note = fmt.Sprintf("At %s, event %s. The pool is made of %s. In use includes rounding.", w.capturePoint.name, report.Count(index+1), stats.Path)
		w.maps.Content = []report.Map{{Segments: segments}}
	}
}

func (w *replayWatcher) sites() (section report.Section[*report.Sites]) {
	if !slices.ContainsFunc(w.stacks, func(s *trace.Stack) bool { return s != nil }) {
		section.Note = "This trace has no call stacks. RMM logs and minimalloc files never do; a PyTorch snapshot does if it was recorded with them."
		return section
	}
	section.Note, section.Content = "By the bytes held at "+w.capturePoint.name+". Open a site for its heaviest stack.", &report.Sites{}
	for _, stack := range w.stacks {
		section.Content.Add(usersFrames(stack), *w.tallies[stack])
	}
	return section
}

// usersFrames drops the frames that would make all of a PyTorch program one site: the C++ ones if there are Python
// ones, and then the innermost ones that belong to PyTorch itself.
func usersFrames(stack *trace.Stack) (frames []report.Frame) {
	if stack == nil {
		return nil
	}
	isPython := func(f trace.Frame) bool { return strings.HasSuffix(f.File, ".py") || strings.HasPrefix(f.File, "<") }
	onlyPython := slices.ContainsFunc(stack.Frames, isPython)
	for _, f := range stack.Frames {
		if isPython(f) || !onlyPython {
			frames = append(frames, report.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	return frames[max(slices.IndexFunc(frames, isOutsideTorch), 0):]
}

func isOutsideTorch(f report.Frame) bool {
	for _, namespace := range []string{"torch::unwind::", "torch::CapturedTraceback", "torch::cuda::", "c10::", "at::detail::"} {
		if strings.HasPrefix(f.Function, namespace) {
			return false
		}
	}
	return !strings.Contains(f.File, "-packages/torch/") && !strings.Contains(f.File, `-packages\torch\`)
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
