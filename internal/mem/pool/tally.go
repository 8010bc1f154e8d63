package pool

import (
	"maps"
	"runtime"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// collectBatch bounds the pending frees that one hold of an arena's lock takes back for the sake of statistics.
const collectBatch = 64

// Leased is the bytes of a graph arena's blocks, free or taken. The caller holds Mu.
func (a *Arena) Leased() (size int) {
	for _, h := range a.heaps {
		if h != nil {
			size += h.leased
		}
	}
	return size
}

// Leaving is the bytes that are pending outside the arenas: chunks on their way back, and pages that spans have given up.
func (p *Pool) Leaving() (size int) {
	switch b := p.backing.(type) {
	case *chunked:
		size = int(b.releasing.Load())
	case *paged:
		size = b.pendingInSpans()
	}
	return size
}

// Pending is the freed bytes that no stream can have yet. A graph arena has none, since they go back to its graphs. It
// makes no driver call, and first takes back what is known to have finished, as the next request would. The caller
// holds Mu, which is let go between batches.
func (a *Arena) Pending() int {
	if a.role == roleGraph || a.pending.bytes == 0 {
		return 0
	}
	taken := 0
	for _, stream := range slices.Collect(maps.Keys(a.pending.byStream)) {
		for q := a.pending.byStream[stream]; q != nil && q.oldest().Known(); q = a.pending.byStream[stream] {
			item := a.pending.pop(q)
			a.release(item.piece, item.others)
			if taken++; taken%collectBatch == 0 {
				a.Mu.Unlock()
				runtime.Gosched() // A spin lock is not fair.
				a.Mu.Lock()
			}
		}
	}
	return a.pending.bytes
}

func (p *paged) pendingInSpans() (size int) {
	p.spansMu.Lock()
	defer p.spansMu.Unlock()
	for e := p.slack.Front(); e != nil; e = e.Next() {
		if s := e.Value.(*Span); s.busy() {
			size += (s.mapped - s.pages) * p.cfg.PageSize
		}
	}
	return size
}

// busy reports whether queued work may still touch the pages that the span has given up. It needs spansMu.
func (s *Span) busy() bool {
	return slices.ContainsFunc(s.marks, func(m timeline.Mark) bool { return !m.Known() })
}

// slackState is the state of the pages that the span has given up.
func (s *Span) slackState() State {
	s.pool.spansMu.Lock()
	defer s.pool.spansMu.Unlock()
	if s.busy() {
		return Pending
	}
	return Free
}
