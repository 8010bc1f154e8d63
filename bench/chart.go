package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

// The chart's layout, in pixels.
const (
	chartWidth, chartLeft, chartRight = 1100, 610, 60
	chartTop, chartRow                = 62, 22
)

// chart draws, as SVG, each row whose target is to be several times as fast as its peer.
func (p *report) chart() string {
	rows := slices.DeleteFunc(slices.Clone(p.Rows), func(r row) bool { return r.speedup < 2 || r.Ratio == 0 })
	decades := 1.0
	for _, r := range rows {
		decades = max(decades, math.Log10(max(r.Ratio, r.speedup)))
	}
	x := func(ratio float64) float64 {
		return chartLeft + (chartWidth-chartLeft-chartRight)*math.Log10(max(ratio, 1))/decades
	}
	bottom := chartTop + chartRow*len(rows)

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
<text x="10" y="22" font-size="14" font-weight="bold">Times as fast as the peer, on a log scale. Black marks are targets; a red bar misses its own.</text>
<text x="10" y="42" fill="#555">%s</text>
`, chartWidth, bottom+28, html.EscapeString(display.Printable(p.Hardware)))
	for ratio := 1.0; math.Log10(ratio) <= decades; ratio *= 10 {
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="#ccc"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%gx</text>`+"\n",
			x(ratio), chartTop-4, bottom, bottom+16, ratio)
	}
	for i, r := range rows {
		y, colour := chartTop+chartRow*i, "#5b9bd5"
		if r.Verdict == missed {
			colour = "#d9534f"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s <tspan fill="#777">(%s)</tspan></text>`,
			chartLeft-8, y+12, html.EscapeString(display.Printable(r.Name)), html.EscapeString(r.Peer.Who))
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.0f" height="16" fill="%s"/>`, chartLeft, y, x(r.Ratio)-chartLeft, colour)
		fmt.Fprintf(&svg, `<path d="M%.0f %dv20" stroke="black" stroke-width="2"/>`+"\n", x(r.speedup), y-2)
	}
	return svg.String() + "</svg>\n"
}
