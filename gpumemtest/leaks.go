package gpumemtest

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// leaks remembers the allocations that were live when their allocator closed, even if the test ignored the error.
type leaks struct {
	mu     sync.Mutex
	live   map[*core.Allocation]struct{}
	leaked map[*core.Allocation]struct{}
}

func newLeaks() *leaks {
	return &leaks{live: map[*core.Allocation]struct{}{}, leaked: map[*core.Allocation]struct{}{}}
}

func (l *leaks) onChange(c core.Change) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch c.Op {
	case core.Allocated, core.Found:
		l.live[c.Allocation] = struct{}{}
	case core.Freed:
		delete(l.live, c.Allocation)
	case core.Failed:
	}
}

// noteClosing marks a closing allocator's live allocations as leaked. It is the observer's Holders, which Close calls
// just before it frees them. It adds nothing to Close's error.
func (l *leaks) noteClosing(among []*core.Allocator) string {
	if len(among) != 1 || !among[0].Closed() {
		return ""
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for b := range l.live {
		if b.Allocator == among[0] {
			l.leaked[b] = struct{}{}
		}
	}
	return ""
}

// reports describes the leaks. closing is the result of the device's Close.
func (l *leaks) reports(closing error) (reports []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if closing != nil {
		reports = append(reports, closing.Error())
	}
	if errors.Is(closing, gpumem.ErrBusy) { // The device is still open, and the hold is on one of these.
		maps.Copy(l.leaked, l.live)
	}
	sites := bySite(l.leaked)
	for _, s := range sites[:min(len(sites), mostReports)] {
		reports = append(reports, s.String())
	}
	return append(reports, leftOut(len(sites), "call sites that leak")...)
}

// site is the allocations of one allocator that one call stack made.
type site struct {
	allocator    *core.Allocator
	stack        []uintptr
	count, bytes int
}

// bySite puts the most bytes first.
func bySite(allocations map[*core.Allocation]struct{}) []site {
	type key struct {
		allocator *core.Allocator
		stack     string
	}
	sites := map[key]site{}
	for b := range allocations {
		k := key{b.Allocator, formatStack(b.Stack)}
		sites[k] = site{b.Allocator, b.Stack, sites[k].count + 1, sites[k].bytes + b.Size}
	}
	return slices.SortedFunc(maps.Values(sites), func(a, b site) int {
		return cmp.Or(b.bytes-a.bytes, cmp.Compare(callsite.Key(a.stack), callsite.Key(b.stack)))
	})
}

func (s site) String() string {
	what := fmt.Sprintf("%d buffers of %s in all", s.count, bytesize.Format(s.bytes))
	if s.count == 1 {
		what = "1 buffer of " + bytesize.Format(s.bytes)
	}
	return fmt.Sprintf("gpumemtest: leak: %s from %v, allocated at:%s", what, s.allocator, formatStack(s.stack))
}
