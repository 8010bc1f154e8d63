package report

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	columns        = 480
	columnsPerBand = 8 // that share a hover title
	plotHeight     = 1000
)

// Timeline is bytes in use and reserved along an axis. It keeps the extremes of each of a fixed number of columns, so
// no peak is lost however many samples there are.
type Timeline struct {
	Title string
	Limit int // drawn if it is near the data

	axis     string
	span     float64
	label    func(float64) string
	integers bool // the axis has no fractions
	columns  [columns]column
	at       int    // the column of the last sample
	last     column // the last sample
	peak     column
	peakAt   float64
}

type column struct{ low, high, reserved int }

// OverEvents makes a timeline whose positions count events from 0.
func OverEvents(events int) *Timeline {
	label := func(x float64) string { return Count(int(x)) }
	return &Timeline{axis: "Events, in order", span: float64(max(events, 1)), label: label, integers: true}
}

// OverTime makes a timeline whose positions are nanoseconds from start.
func OverTime(start, end time.Time) *Timeline {
	span := max(end.Sub(start), time.Microsecond)
	precision := time.Duration(math.Pow(10, math.Floor(math.Log10(float64(span)))-2))
	label := func(x float64) string { return time.Duration(x).Round(precision).String() }
	return &Timeline{axis: "Time since " + start.Format("2 Jan 15:04:05 MST"), span: float64(span), label: label}
}

// Add takes the state from position onwards. Positions do not go back.
func (t *Timeline) Add(position float64, inUse, reserved int) {
	now := column{inUse, inUse, reserved}
	t.advance(min(int(position/t.span*columns), columns-1))
	if position <= 0 && t.peak == (column{}) {
		t.columns[0] = now
	}
	t.columns[t.at].widen(now)
	if inUse > t.peak.high {
		t.peakAt = position
	}
	t.peak.widen(now)
	t.last = now
}

func (t *Timeline) advance(to int) {
	for t.at < to {
		t.at++
		t.columns[t.at] = t.last
	}
}

func (c *column) widen(by column) {
	*c = column{min(c.low, by.low), max(c.high, by.high), max(c.reserved, by.reserved)}
}

type chart struct {
	Title, Axis         string
	Low, High, Reserved string // SVG paths, left open along the bottom
	X, Y                []tick
	Bands               []band
	Peak, PeakReserved  int
	PeakX, PeakY        string
	Limit               *tick
}

type band struct{ X, Width, Title string }

// Chart lays the timeline out for the template.
func (t *Timeline) Chart() any {
	t.advance(columns - 1)
	most := max(t.peak.high, t.peak.reserved, 1)
	showLimit := t.Limit > 0 && t.Limit/2 <= most
	if showLimit {
		most = max(most, t.Limit)
	}
	step := 1
	for most/step > 5 {
		step *= 2
	}
	top := float64(most) * 1.06
	height := func(bytes int) string { return percent(top-float64(bytes), top) }
	c := chart{
		Title: t.Title, Axis: t.axis, X: t.ticks(), Bands: t.bands(),
		Low:      t.path(top, func(c column) int { return c.low }),
		High:     t.path(top, func(c column) int { return c.high }),
		Reserved: t.path(top, func(c column) int { return c.reserved }),
		Peak:     t.peak.high, PeakReserved: t.peak.reserved, PeakX: percent(t.peakAt, t.span), PeakY: height(t.peak.high),
	}
	for bytes := 0; float64(bytes) <= top; bytes += step {
		c.Y = append(c.Y, tick{height(bytes), roundBytes(bytes)})
	}
	if showLimit {
		c.Limit = &tick{height(t.Limit), bytesize.Format(t.Limit)}
	}
	return c
}

func (t *Timeline) path(top float64, value func(column) int) string {
	var path strings.Builder
	fmt.Fprintf(&path, "M-9 %d", 2*plotHeight)
	for i, c := range t.columns {
		if i == 0 || value(c) != value(t.columns[i-1]) {
			if i > 0 {
				fmt.Fprintf(&path, "H%d", i)
			}
			fmt.Fprintf(&path, "V%.0f", plotHeight*(1-float64(value(c))/top))
		}
	}
	fmt.Fprintf(&path, "H%dV%d", columns+9, 2*plotHeight)
	return path.String()
}

// ticks are at most five round positions, which is what fits on a phone.
func (t *Timeline) ticks() (ticks []tick) {
	unit := 1.0
	if !t.integers && t.span > float64(4*time.Hour) {
		unit = float64(time.Hour)
	} else if !t.integers && t.span > float64(4*time.Minute) {
		unit = float64(time.Minute)
	}
	step := unit
	for i := 0; t.span/step > 5; i++ {
		step *= []float64{2, 2.5, 2}[i%3]
	}
	for x := 0.0; x <= t.span*0.97; x += step {
		ticks = append(ticks, tick{percent(x, t.span), t.label(x)})
	}
	return ticks
}

func (t *Timeline) bands() (bands []band) {
	for first := 0; first < columns; first += columnsPerBand {
		all := t.columns[first]
		for _, c := range t.columns[first:][:columnsPerBand] {
			all.widen(c)
		}
		title := fmt.Sprintf("%s to %s\nin use: %s to %s\nreserved: up to %s",
			t.label(t.span*float64(first)/columns), t.label(t.span*float64(first+columnsPerBand)/columns),
			bytesize.Format(all.low), bytesize.Format(all.high), bytesize.Format(all.reserved))
		bands = append(bands, band{percent(first, columns), percent(columnsPerBand, columns), title})
	}
	return bands
}
