package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/trace"
)

// hostCapacity lets a trace from a larger machine replay on the host device, whose pages cost nothing until touched.
const hostCapacity = 4 * bytesize.TiB

// replayHeap keeps garbage from doubling the memory of a long trace.
const replayHeap = 1792 * bytesize.MiB

var strategies = map[string]gpumem.Strategy{"pool": gpumem.Pool, "driver": gpumem.DriverPool, "direct": gpumem.Direct}

type replayCommand struct {
	Device   string   `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	Strategy string   `enum:"pool,driver,direct" default:"pool" help:"pool (ours), driver (the driver's pool) or direct (a driver call each time)."`
	Limit    sizeFlag `xor:"limit" placeholder:"SIZE" help:"The most memory to reserve, in bytes or as in 8GiB. The default, 0, is no limit."`
	Fit      bool     `xor:"limit" help:"Find the smallest limit under which the trace finishes, and report that replay."`
	Verify   bool     `help:"Stamp every page of each block and check it at the free. There are then no warm passes."`
	JSON     bool     `help:"Print JSON."`
	HTML     string   `placeholder:"PAGE" help:"Also write a self-contained page of charts to this file, even if the trace does not fit."`

	MaxStreams     int  `default:"24000" placeholder:"N" help:"The most streams to make, at about 30 KiB each; a trace with more shares them. The default is 24000, and 0 is no bound."`
	SnapshotDevice *int `placeholder:"N" help:"Which device of a PyTorch snapshot to replay. The default is the busiest."`

	File string `arg:"" help:"An RMM log, a PyTorch snapshot or a minimalloc CSV, plain or gzipped; - is standard input."`
}

type replayReport struct {
	Device            string  `json:"device"`
	Model             string  `json:"model"`
	Strategy          string  `json:"strategy"`
	Path              string  `json:"path"`
	Reason            string  `json:"reason"`
	LimitBytes        int     `json:"limit_bytes"`
	Verified          bool    `json:"verified"`
	Events            int     `json:"events"`
	ReplayedEvents    int     `json:"replayed_events"`
	UnmatchedFrees    int     `json:"unmatched_frees"`
	LeftoverBlocks    int     `json:"leftover_blocks"`
	Streams           int     `json:"streams"`
	PeakLiveBytes     int     `json:"peak_live_bytes"`
	PeakReservedBytes int     `json:"peak_reserved_bytes"`
	PageMoves         int64   `json:"page_moves"`
	WarmPasses        int     `json:"warm_passes"`
	ColdSeconds       float64 `json:"cold_seconds"`
	NsPerEvent        float64 `json:"ns_per_event"`
	TimedPass         string  `json:"timed_pass"`

	Format string     `json:"format"`
	Notes  []string   `json:"notes,omitempty"`
	Fit    *fitReport `json:"fit,omitempty"`

	RefusedRequests int             `json:"refused_requests,omitempty"`
	Refusals        []refusalReport `json:"refusals,omitempty"`
}

type fitReport struct {
	LimitBytes        int `json:"limit_bytes"`
	FailingLimitBytes int `json:"failing_limit_bytes,omitempty"`
	StepBytes         int `json:"step_bytes"`

	NeededLimitBytes   int `json:"needed_limit_bytes,omitempty"`
	NeededAtLeastBytes int `json:"needed_at_least_bytes,omitempty"`
}

func (c *replayCommand) Run(ctx context.Context, out io.Writer) error {
	if c.MaxStreams < 0 {
		return fmt.Errorf("--max-streams is %d; it must be 0 or more", c.MaxStreams)
	}
	if err := c.checkPagePath(); err != nil {
		return err
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		defer debug.SetMemoryLimit(debug.SetMemoryLimit(replayHeap))
	}
	log, err := c.read()
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(c.Device, gpumem.WithHostCapacity(hostCapacity))
	if err != nil {
		return err
	}
	return errors.Join(c.replay(ctx, out, dev, log), dev.Close())
}

func (c *replayCommand) replay(ctx context.Context, out io.Writer, dev *gpumem.Device, log *trace.Trace) error {
	report, err := c.measure(ctx, dev, log)
	if errors.Is(err, gpumem.ErrOutOfMemory) && c.HTML != "" {
		return errors.Join(err, c.writeFailurePage(ctx, dev, log, err))
	}
	if err != nil {
		return err
	}
	if c.JSON {
		err = printJSON(out, report)
	} else {
		_, err = io.WriteString(out, report.String())
	}
	if err != nil || c.HTML == "" {
		return err
	}
	page, err := c.replayPage(ctx, dev, log, report)
	if err != nil {
		return err
	}
	return c.writePage(ctx, page)
}

func (c *replayCommand) read() (*trace.Trace, error) {
	opts := []trace.ReadOption{trace.WithPacking()}
	if c.SnapshotDevice != nil {
		opts = append(opts, trace.WithSnapshotDevice(*c.SnapshotDevice))
	}
	if c.File == "-" {
		return trace.Read(os.Stdin, opts...)
	}
	return trace.ReadFile(c.File, opts...)
}

// config has what all of the command's replays have in common.
func (c *replayCommand) config(limit int) trace.ReplayConfig {
	return trace.ReplayConfig{Allocator: gpumem.AllocatorConfig{Strategy: strategies[c.Strategy], Limit: limit}, MaxStreams: c.MaxStreams}
}

func (c *replayCommand) measure(ctx context.Context, dev *gpumem.Device, log *trace.Trace) (replayReport, error) {
	config := c.config(int(c.Limit))
	config.Verify = c.Verify
	if !c.Fit {
		result, err := trace.Replay(ctx, dev, log, config)
		if err != nil {
			return replayReport{}, err
		}
		return c.report(dev.Info(), log, result), nil
	}
	fit, err := trace.Fit(ctx, dev, log, config)
	if err != nil {
		return replayReport{}, err
	}
	report := c.report(dev.Info(), log, fit)
	report.LimitBytes = fit.Stats.Limit
	const step = bytesize.GPUPage // trace.Fit tries multiples of the page size, which this command leaves at its default
	report.Fit = &fitReport{LimitBytes: fit.Stats.Limit, FailingLimitBytes: max(fit.Stats.Limit-step, 0), StepBytes: step}
	if len(report.Refusals) > 0 {
		err = report.Fit.fitRefusals(ctx, dev, log, config, report.Refusals[0])
	}
	return report, err
}

func (c *replayCommand) report(dev gpumem.DeviceInfo, log *trace.Trace, r *trace.Result) replayReport {
	report := replayReport{
		Format: log.Format, Notes: log.Notes,
		Device: dev.Name, Model: dev.Model, Strategy: c.Strategy, Path: r.Stats.Path, Reason: r.Stats.Reason,
		LimitBytes: int(c.Limit), Verified: c.Verify,
		Events: log.Len(), ReplayedEvents: r.Replayed, UnmatchedFrees: r.UnmatchedFrees, LeftoverBlocks: r.Leftovers, Streams: r.Streams,
		PeakLiveBytes: r.PeakLive, PeakReservedBytes: r.Stats.PeakReserved, PageMoves: r.Stats.PageMoves,
		WarmPasses: len(r.Warm), ColdSeconds: r.Cold.Seconds(), NsPerEvent: math.Round(r.NsPerEvent()*10) / 10, TimedPass: "warm",
	}
	report.Refusals, report.RefusedRequests = worstRefusals(log)
	if c.MaxStreams > 0 && r.Streams > c.MaxStreams {
		report.Notes = append(slices.Clip(log.Notes), fmt.Sprintf(
			"The trace's %d streams share %d, which can change what is reserved. --max-streams 0 gives each its own.", r.Streams, c.MaxStreams))
	}
	if len(r.Warm) == 0 {
		report.TimedPass = "cold"
	}
	return report
}

func (r replayReport) String() string {
	var out strings.Builder
	row := func(label, format string, args ...any) {
		fmt.Fprintf(&out, "%-15s%s\n", label, display.Printable(fmt.Sprintf(format, args...)))
	}
	row("device", "%s: %s", r.Device, r.Model)
	row("strategy", "%s: %s", r.Strategy, r.Path)
	if r.Reason != "" {
		row("because", "%s", r.Reason)
	}
	row("format", "%s", formatName(r.Format))
	for _, note := range r.Notes {
		row("note", "%s", note)
	}
	for _, refusal := range r.Refusals {
		row("refused", "%s at %s, with %s", bytesize.Format(refusal.SizeBytes), refusal.place(), refusal.live())
	}
	if more := r.RefusedRequests - len(r.Refusals); more > 0 {
		row("refused", "%d more, none of which needed more", more)
	}
	if need := r.Fit.need(); need != "" {
		row("needed limit", "%s", need)
		row("without that", "%s", r.Fit)
	} else if r.Fit != nil {
		row("smallest limit", "%s", r.Fit)
	} else if r.LimitBytes > 0 {
		row("limit", "%s", bytesize.Format(r.LimitBytes))
	}
	row("events", "%d", r.Events)
	if others := r.Events - r.ReplayedEvents - r.UnmatchedFrees; others > 0 {
		row("skipped", "%d (refused requests and empty blocks)", others)
	}
	if r.UnmatchedFrees > 0 {
		row("skipped", "%d (frees of blocks that the log does not allocate; the peaks leave those blocks out)", r.UnmatchedFrees)
	}
	row("streams", "%d", r.Streams)
	row("peak live", "%s", bytesize.Format(r.PeakLiveBytes))
	ratio := ""
	if r.PeakLiveBytes > 0 {
		ratio = fmt.Sprintf(" (%.3fx peak live)", float64(r.PeakReservedBytes)/float64(r.PeakLiveBytes))
	}
	row("peak reserved", "%s%s", bytesize.Format(r.PeakReservedBytes), ratio)
	row("page moves", "%d", r.PageMoves)
	if r.Verified {
		row("cold pass", "%.3f s, %.1f ns per event, with the checks", r.ColdSeconds, r.NsPerEvent)
		row("verified", "every block kept its stamps")
	} else {
		row("cold pass", "%.3f s", r.ColdSeconds)
		row("warm passes", "%.1f ns per event (median of %d)", r.NsPerEvent, r.WarmPasses)
	}
	return out.String()
}

// String gives each limit exactly, in a form that --limit takes.
func (f *fitReport) String() string {
	switch {
	case f.LimitBytes == 0:
		return "any; the trace allocates nothing"
	case f.FailingLimitBytes == 0:
		return fmt.Sprintf("%dMiB, the least that is tried", f.LimitBytes/bytesize.MiB)
	}
	return fmt.Sprintf("%dMiB (%s); %dMiB runs out of memory", f.LimitBytes/bytesize.MiB, bytesize.Format(f.LimitBytes), f.FailingLimitBytes/bytesize.MiB)
}
