package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/trace"
)

// mostRefusals bounds those that are listed, since a program that retries can log any number.
const mostRefusals = 5

// refusalReport is a request that the recorded program was refused.
type refusalReport struct {
	Event      int `json:"event"` // counted from 1
	Line       int `json:"line,omitempty"`
	SizeBytes  int `json:"size_bytes"`
	LiveBytes  int `json:"live_bytes"`
	LiveBlocks int `json:"live_blocks"`
}

// needed cannot overflow.
func (r refusalReport) needed() int { return r.LiveBytes + min(r.SizeBytes, math.MaxInt-r.LiveBytes) }

func (r refusalReport) place() string {
	if r.Line > 0 {
		return fmt.Sprintf("line %d", r.Line)
	}
	return "event " + report.Count(r.Event)
}

func (r refusalReport) live() string {
	return fmt.Sprintf("%s live in %s", bytesize.Format(r.LiveBytes), display.Count(r.LiveBlocks, "block"))
}

// worstRefusals lists those that needed the most, in that order, and counts them all. Of equals the later comes first,
// as it may have ended the program.
func worstRefusals(log *trace.Trace) (worst []refusalReport, count int) {
	for r := range log.Refusals() {
		count++
		next := refusalReport{Event: r.Event + 1, SizeBytes: r.Size, LiveBytes: r.Live, LiveBlocks: r.Blocks}
		if at := slices.IndexFunc(worst, func(w refusalReport) bool { return w.needed() <= next.needed() }); at >= 0 {
			worst = slices.Insert(worst, at, next)
		} else {
			worst = append(worst, next)
		}
		worst = worst[:min(len(worst), mostRefusals)]
	}
	for i := range worst {
		worst[i].Line = log.Event(worst[i].Event - 1).Line
	}
	return worst, count
}

// fitRefusals finds what the program would have needed. If the device has less, it gives a lower bound.
func (f *fitReport) fitRefusals(ctx context.Context, dev *gpumem.Device, log *trace.Trace, config trace.ReplayConfig, worst refusalReport) error {
	if f.NeededAtLeastBytes = worst.needed(); f.NeededAtLeastBytes > dev.Info().Memory {
		return nil
	}
	config.GrantRefusals = true
	granted, err := trace.Fit(ctx, dev, log, config)
	if err == nil {
		f.NeededLimitBytes = granted.Stats.Limit
	} else if !errors.Is(err, gpumem.ErrOutOfMemory) {
		return err
	}
	return nil
}

// need is "" unless some bytes were refused.
func (f *fitReport) need() string {
	switch {
	case f == nil || f.NeededAtLeastBytes == 0:
		return ""
	case f.NeededLimitBytes == 0:
		return fmt.Sprintf("at least %s to grant what was refused, which does not fit this device", bytesize.Format(f.NeededAtLeastBytes))
	}
	return fmt.Sprintf("%dMiB (%s) to grant what was refused", f.NeededLimitBytes/bytesize.MiB, bytesize.Format(f.NeededLimitBytes))
}

// refusalPoint is the last event that reaches the allocator before a refusal. Only a pass can tell which that is.
func refusalPoint(ctx context.Context, dev *gpumem.Device, log *trace.Trace, config trace.ReplayConfig, r refusalReport) (capturePoint, error) {
	last := -1
	note := func(event int, _ *gpumem.Allocator) {
		if event < r.Event {
			last = event
		}
	}
	_, err := watchOnePass(ctx, dev, log, config, note)
	return capturePoint{"the refusal", func(event, _ int) bool { return event == last }}, err
}

func (r replayReport) failures(log *trace.Trace) (section report.Section[[]report.Failure]) {
	section.Note = refusalsNote(r.RefusedRequests)
	if r.RefusedRequests > 1 {
		section.Note += " Those that needed the most come first, and the map shows the first."
	}
	if need := r.Fit.need(); need != "" {
		section.Note += " It would have needed " + need + "."
	}
	section.Content = describeRefusals(log, r.Refusals)
	return section
}

func describeRefusals(log *trace.Trace, refusals []refusalReport) (failures []report.Failure) {
	for _, refusal := range refusals {
		failures = append(failures, report.Failure{
			When: refusal.place(), Where: "the recorded program", Size: refusal.SizeBytes, Hit: "not recorded",
			Text:  fmt.Sprintf("It had %s, so it needed at least %s.", refusal.live(), bytesize.Format(refusal.needed())),
			Stack: usersFrames(log.Event(refusal.Event - 1).Stack),
		})
	}
	return failures
}

func refusalsNote(count int) string {
	return "The recorded program was refused " + display.Count(count, "request") + ", which the replay leaves out."
}
