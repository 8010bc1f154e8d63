package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

// us is the Who of our own figures.
const us = "gpumem"

// figure is one measurement, or the reason that there is none. Less is always better.
type figure struct {
	Who   string  `json:"who"`
	Value float64 `json:"value"`
	Unit  string  `json:"unit"`
	err   error
}

func failed(who string, err error) figure { return figure{Who: who, err: err} }

func mebibytes(who string, bytes int) figure {
	return figure{Who: who, Value: float64(bytes) / (1 << 20), Unit: "MiB"}
}

// as renames a figure of ours that serves as another's baseline.
func (f figure) as(who string) figure {
	f.Who = who
	return f
}

func (f *figure) String() string {
	if f.Value == float64(int64(f.Value)) || f.Value >= 1000 {
		return fmt.Sprintf("%.0f %s", f.Value, f.Unit)
	}
	return fmt.Sprintf("%.1f %s", f.Value, f.Unit)
}

// The verdicts. A row without a target has none.
const (
	met         = "met"
	missed      = "MISSED"
	notMeasured = "not measured"
)

// row is a line of the table.
type row struct {
	Section string  `json:"section"`
	Name    string  `json:"name"`
	Target  string  `json:"target,omitempty"`
	Ours    *figure `json:"ours,omitempty"`
	Peer    *figure `json:"peer,omitempty"`
	Ratio   float64 `json:"ratio,omitempty"`
	Verdict string  `json:"verdict,omitempty"`
	Note    string  `json:"note,omitempty"`
	Error   string  `json:"error,omitempty"`
	speedup float64 // the target, if it is one of being faster
}

// faster compares times, and wants ours to be at least factor times as fast. Factor 0 sets no target.
func faster(name string, factor float64, ours, peer figure) row {
	r := newRow(name, ours, &peer)
	if r.Verdict == "" && ours.Value > 0 {
		r.Ratio = peer.Value / ours.Value
	}
	if factor == 0 {
		return r
	}
	r.speedup = factor
	return r.judge(fmt.Sprintf("at least %gx as fast", factor), r.Ratio >= factor)
}

// within wants ours to be at most factor times the peer's. Factor 0 sets no target.
func within(name string, factor float64, ours, peer figure) row {
	r := newRow(name, ours, &peer)
	if r.Verdict == "" && peer.Value > 0 {
		r.Ratio = ours.Value / peer.Value
	}
	if factor == 0 {
		return r
	}
	return r.judge(fmt.Sprintf("at most %gx", factor), ours.Value <= factor*peer.Value)
}

// atMost holds ours to a fixed bound.
func atMost(name string, bound float64, ours figure) row {
	return newRow(name, ours, nil).judge(strings.TrimSpace(fmt.Sprintf("at most %g %s", bound, ours.Unit)), ours.Value <= bound)
}

// newRow keeps whichever figures exist. If one is missing, the row already has its verdict.
func newRow(name string, ours figure, peer *figure) row {
	r := row{Name: name, Ours: &ours, Peer: peer}
	if peer != nil && peer.err != nil {
		r.Peer, r.Verdict = nil, notMeasured
		r.Error = fmt.Sprintf("%s: %v", peer.Who, peer.err)
		if errors.Is(peer.err, errNoPeers) {
			r.Error = ""
		}
		if errors.Is(peer.err, errPeerOutOfMemory) {
			r.Error, r.Note = "", fmt.Sprintf("%s %v", peer.Who, peer.err)
		}
	}
	if ours.err != nil {
		r.Ours, r.Verdict, r.Error = nil, missed, fmt.Sprintf("%s: %v", ours.Who, ours.err)
	}
	return r
}

func (r row) judge(target string, holds bool) row {
	r.Target = target
	switch {
	case r.Verdict != "":
	case holds:
		r.Verdict = met
	default:
		r.Verdict = missed
	}
	return r
}

// noting adds to the row's note.
func (r row) noting(format string, args ...any) row {
	if r.Note != "" {
		r.Note += "; "
	}
	r.Note += fmt.Sprintf(format, args...)
	return r
}

// report prints rows as they come, so that a run that is cut short still shows something.
type report struct {
	Hardware string `json:"hardware"`
	Rows     []row  `json:"rows"`
	out      io.Writer
}

func newReport(out io.Writer, hardware string) *report {
	fmt.Fprintf(out, "%s\n\n| Measure | Target | Ours | Peer | Ratio | Result |\n|---|---|--:|--:|--:|---|\n", hardware)
	return &report{Hardware: hardware, out: out}
}

func (p *report) add(r row) {
	if r.Target == "" && r.Peer == nil && r.Error == "" && r.Note == "" && r.Verdict == notMeasured {
		return // it was there only to show a peer, and peers are off
	}
	p.Rows = append(p.Rows, r)
	var ours, peer, ratio string
	if r.Ours != nil {
		ours = r.Ours.String()
	}
	if r.Peer != nil {
		peer = fmt.Sprintf("%s: %s", r.Peer.Who, r.Peer)
	}
	if r.Ratio != 0 {
		ratio = strconv.FormatFloat(r.Ratio, 'g', 4, 64) + "x"
	}
	r.Verdict = display.WithReason(r.Verdict, r.Note)
	name := strings.ReplaceAll(display.Printable(r.Name), "|", `\|`)
	fmt.Fprintf(p.out, "| %s | %s | %s | %s | %s | %s |\n", name, r.Target, ours, peer, ratio, r.Verdict)
}

// finish prints each distinct error and the totals, and fails if anything that should have run did not.
func (p *report) finish() error {
	var problems []string
	verdicts := map[string]int{}
	for _, r := range p.Rows {
		if r.Target != "" {
			verdicts[r.Verdict]++
		}
		if r.Error != "" && !slices.Contains(problems, r.Error) {
			problems = append(problems, r.Error)
			fmt.Fprintf(p.out, "\n%s:\n\n", display.Printable(r.Name))
			for line := range strings.Lines(r.Error) {
				fmt.Fprintf(p.out, "    %s\n", display.Printable(strings.TrimRight(line, "\n")))
			}
		}
	}
	fmt.Fprintf(p.out, "\nTargets: %d met, %d missed, %d not measured.\n", verdicts[met], verdicts[missed], verdicts[notMeasured])
	if len(problems) > 0 {
		return errors.New("some measurements failed; the reasons follow the table")
	}
	return nil
}
