package observe

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Site is what one call stack has taken from the allocators of one name and kind.
type Site struct {
	// Frames starts at the call into gpumem. It is empty for buffers from before the profile began.
	Frames    []runtime.Frame
	Allocator string
	Kind      gpumem.Kind

	InUseBytes, InUseObjects int64 // live now
	AllocBytes, AllocObjects int64 // since the profile began, whether freed or not

	_ struct{}
}

// String names the first frame, as in "main.load (load.go:12)".
func (s Site) String() string { return callsite.Describe(s.Frames) }

type siteTotals struct {
	*origin
	inUse, total tally
}

// Sites lists the call stacks, with the most bytes in use first.
func (p *Profile) Sites() []Site {
	// Merge the stacks that differ only in frames inside gpumem.
	merged := map[originKey]*siteTotals{}
	for o, a := range p.totals() {
		var stack strings.Builder
		for _, f := range o.frames() {
			fmt.Fprintln(&stack, f.Function, f.File, f.Line)
		}
		key := originKey{stack.String(), o.allocator, o.kind}
		if first := merged[key]; first != nil {
			first.inUse.add(a.inUse)
			first.total.add(a.total)
		} else {
			merged[key] = a
		}
	}
	sites := make([]Site, 0, len(merged))
	for _, a := range merged {
		sites = append(sites, Site{
			Frames: slices.Clone(a.frames()), Allocator: a.allocator, Kind: a.kind,
			InUseBytes: roundCount(a.inUse.bytes), InUseObjects: roundCount(a.inUse.objects),
			AllocBytes: roundCount(a.total.bytes), AllocObjects: roundCount(a.total.objects),
		})
	}
	slices.SortFunc(sites, func(a, b Site) int {
		if c := cmp.Or(cmp.Compare(b.InUseBytes, a.InUseBytes), cmp.Compare(b.AllocBytes, a.AllocBytes)); c != 0 {
			return c
		}
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.Allocator, b.Allocator))
	})
	return sites
}

// roundCount rounds an estimate, and saturates: a busy server allocates more bytes in a year than an int64 can count.
func roundCount(estimate float64) int64 {
	if estimate >= math.MaxInt64 {
		return math.MaxInt64
	}
	return int64(math.Round(estimate))
}

// totals copies the figures of each origin. It resolves no stacks, because allocations wait for the lock that it holds.
func (p *Profile) totals() map[*origin]*siteTotals {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	totals := make(map[*origin]*siteTotals, len(p.origins))
	for _, o := range p.origins {
		totals[o] = &siteTotals{origin: o, total: o.allocated}
	}
	for h, t := range p.held {
		totals[h.origin].inUse.add(*t)
	}
	return totals
}

func (p *Profile) heldIn(allocators []*core.Allocator) (held []siteTotals) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for h, t := range p.held {
		if slices.Contains(allocators, h.from) {
			held = append(held, siteTotals{origin: h.origin, inUse: *t})
		}
	}
	return held
}

// describeHolders names the call sites that hold the most, for an out-of-memory error or a leak report.
func (p *Profile) describeHolders(allocators []*core.Allocator) string {
	const most = 3
	lines := map[string]tally{}
	for _, a := range p.heldIn(allocators) {
		line := callsite.Describe(a.frames())
		a.inUse.add(lines[line])
		lines[line] = a.inUse
	}
	if len(lines) == 0 {
		return ""
	}
	largest := slices.SortedFunc(maps.Keys(lines), func(a, b string) int {
		return cmp.Or(cmp.Compare(lines[b].bytes, lines[a].bytes), cmp.Compare(a, b))
	})
	var parts []string
	for _, line := range largest[:min(len(largest), most)] {
		parts = append(parts, line+" with "+bytesize.Format(int(roundCount(lines[line].bytes))))
	}
	if len(largest) > most {
		parts = append(parts, fmt.Sprintf("and %d more", len(largest)-most))
	}
	if p.rate > 1 {
		return "the largest holders, by sampling, are " + strings.Join(parts, ", ")
	}
	return "the largest holders are " + strings.Join(parts, ", ")
}
