package engine

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Freed memory is stranded if no stream can have it before a drain. A pool with room would grow instead of asking for one.

const (
	// minStranded is how much a pool may strand before a drain, if it has less than that in use.
	minStranded = 256 * bytesize.MiB
	// leastStranded is what a small block counts as, since each has records too.
	leastStranded = 4 * bytesize.KiB
)

// stranded is under Table.mu.
type stranded struct {
	bytes   int
	since   timeline.Mark // that the next drain reaches
	tooMuch atomic.Bool   // it is read with no lock
}

// strands reports whether freeing b would. The own stream of plain GPU memory can always reuse it.
func (b *block) strands() bool {
	if b.outlived {
		return true
	}
	if b.Pool.onGPU && len(b.others) == 0 {
		return false
	}
	return b.stream.Timeline().NeedsDrain() || slices.ContainsFunc(b.others, func(u user) bool { return u.stream.Timeline().NeedsDrain() })
}

func (p *Pool) strand(size int) {
	everyone, err := p.dev.anyStream()
	if err != nil {
		return // The device has closed or failed.
	}
	t, s := p.dev.table, &p.stranded
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.since.Known() {
		s.bytes, s.since = 0, everyone.Timeline().Now()
	}
	s.bytes += max(size, leastStranded)
	s.tooMuch.Store(s.bytes >= max(minStranded, p.bytes))
}

// Recover waits briefly for the device if the pool has stranded too much. Alloc calls it. A free cannot, since it must not
// wait, and a drain in the background could meet a capture which nobody has announced.
func (p *Pool) Recover() {
	s := &p.stranded
	if !s.tooMuch.Load() || !s.tooMuch.Swap(false) {
		return
	}
	p.dev.table.mu.Lock()
	since := s.since
	s.bytes = 0
	p.dev.table.mu.Unlock()
	if p.dev.core.Enter() != nil {
		return
	}
	defer p.dev.core.Exit()
	ctx, cancel := context.WithTimeout(context.Background(), p.alloc.BriefWait())
	defer cancel()
	_ = since.Await(ctx) // The pool then grows by as much again.
}
