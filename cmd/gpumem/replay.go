package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/bytesize"
	"github.com/gpumem/gpumem/trace"
)

// hostCapacity lets a trace from a larger machine replay on the host device, whose pages cost nothing until touched.
const hostCapacity = 4 * bytesize.TiB

var strategies = map[string]gpumem.Strategy{"pool": gpumem.Pool, "driver": gpumem.DriverPool, "direct": gpumem.Direct}

type replayCommand struct {
	Device   string   `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	Strategy string   `enum:"pool,driver,direct" default:"pool" help:"pool (ours), driver (the driver's pool) or direct (a driver call each time)."`
	Limit    sizeFlag `placeholder:"SIZE" help:"The most memory to reserve, in bytes or as in 8GiB. The default, 0, is no limit."`
	Verify   bool     `help:"Stamp every page of each block and check it at the free. There are then no warm passes."`
	JSON     bool     `help:"Print JSON."`
	File     string   `arg:"" help:"An RMM allocation log, plain or gzipped; - is standard input."`
}

type sizeFlag int

func (s *sizeFlag) UnmarshalText(text []byte) error {
	size, err := bytesize.Parse(string(text))
	*s = sizeFlag(size)
	return err
}

type replayReport struct {
	Device            string  `json:"device"`
	Model             string  `json:"model"`
	Strategy          string  `json:"strategy"`
	Path              string  `json:"path"`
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
}

func (c *replayCommand) Run(ctx context.Context, out io.Writer) error {
	log, err := c.read()
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(c.Device, gpumem.WithHostCapacity(hostCapacity))
	if err != nil {
		return err
	}
	info := dev.Info()
	result, err := trace.Replay(ctx, dev, log, trace.ReplayConfig{
		Allocator: gpumem.AllocatorConfig{Strategy: strategies[c.Strategy], Limit: int(c.Limit)},
		Verify:    c.Verify,
	})
	if err := errors.Join(err, dev.Close()); err != nil {
		return err
	}
	report := c.report(info, result)
	if c.JSON {
		return printJSON(out, report)
	}
	_, err = io.WriteString(out, report.String())
	return err
}

func (c *replayCommand) read() (*trace.Trace, error) {
	if c.File == "-" {
		return trace.Read(os.Stdin)
	}
	return trace.ReadFile(c.File)
}

func (c *replayCommand) report(dev gpumem.DeviceInfo, r *trace.Result) replayReport {
	report := replayReport{
		Device: dev.Name, Model: dev.Model, Strategy: c.Strategy, Path: r.Stats.Path, LimitBytes: int(c.Limit), Verified: c.Verify,
		Events: r.Events, ReplayedEvents: r.Replayed, UnmatchedFrees: r.UnmatchedFrees, LeftoverBlocks: r.Leftovers, Streams: r.Streams,
		PeakLiveBytes: r.PeakLive, PeakReservedBytes: r.Stats.PeakReserved, PageMoves: r.Stats.PageMoves,
		WarmPasses: len(r.Warm), ColdSeconds: r.Cold.Seconds(), NsPerEvent: math.Round(r.NsPerEvent()*10) / 10, TimedPass: "warm",
	}
	if len(r.Warm) == 0 {
		report.TimedPass = "cold"
	}
	return report
}

func (r replayReport) String() string {
	var out strings.Builder
	row := func(label, format string, args ...any) {
		fmt.Fprintf(&out, "%-15s%s\n", label, printable(fmt.Sprintf(format, args...)))
	}
	row("device", "%s: %s", r.Device, r.Model)
	row("strategy", "%s: %s", r.Strategy, r.Path)
	if r.LimitBytes > 0 {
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
