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

type account struct {
	*origin
	inUse, total tally
}

// Sites lists the call stacks, with the most bytes in use first.
func (p *Profile) Sites() []Site {
	// One line of the user's reaches the allocator along several paths.
	merged := map[originKey]*account{}
	for o, a := range p.accounts() {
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
			InUseBytes: whole(a.inUse.bytes), InUseObjects: whole(a.inUse.objects),
			AllocBytes: whole(a.total.bytes), AllocObjects: whole(a.total.objects),
		})
	}
	slices.SortFunc(sites, func(a, b Site) int {
		if order := cmp.Or(cmp.Compare(b.InUseBytes, a.InUseBytes), cmp.Compare(b.AllocBytes, a.AllocBytes)); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.Allocator, b.Allocator))
	})
	return sites
}

// whole saturates. A busy server allocates more bytes in a year than an int64 can count.
func whole(estimate float64) int64 {
	if estimate >= math.MaxInt64 {
		return math.MaxInt64
	}
	return int64(math.Round(estimate))
}

// accounts only copies, so that samples do not wait while stacks are resolved.
func (p *Profile) accounts() map[*origin]*account {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	accounts := make(map[*origin]*account, len(p.origins))
	for _, o := range p.origins {
		accounts[o] = &account{origin: o, total: o.allocated}
	}
	for h, t := range p.held {
		accounts[h.origin].inUse.add(*t)
	}
	return accounts
}

func (p *Profile) heldIn(allocators []*core.Allocator) (held []account) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for h, t := range p.held {
		if slices.Contains(allocators, h.from) {
			held = append(held, account{origin: h.origin, inUse: *t})
		}
	}
	return held
}

// describeHolders is the end of an out-of-memory error or a leak report.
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
	order := slices.SortedFunc(maps.Keys(lines), func(a, b string) int {
		return cmp.Or(cmp.Compare(lines[b].bytes, lines[a].bytes), cmp.Compare(a, b))
	})
	var parts []string
	for _, line := range order[:min(len(order), most)] {
		parts = append(parts, line+" with "+bytesize.Format(int(whole(lines[line].bytes))))
	}
	if len(order) > most {
		parts = append(parts, fmt.Sprintf("and %d more", len(order)-most))
	}
	if p.rate > 1 {
		return "the largest holders, by sampling, are " + strings.Join(parts, ", ")
	}
	return "the largest holders are " + strings.Join(parts, ", ")
}
