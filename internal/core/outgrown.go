package core

import (
	"context"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// A loop that grows a large buffer in a chunked pool must not run ahead of its stream, because each step ties up a chunk
// that no later size fits in.

// leastHeldBack is the smallest buffer that such a loop waits for.
const leastHeldBack = 8 * bytesize.MiB

// awaitLastMove holds back a loop of Resize.
func (b Buffer) awaitLastMove() {
	a := b.Allocator()
	base, err := b.lockOwner()
	if err != nil {
		return
	}
	moved, size, copied := base.expand().moved, base.memory().size, base.readyMark()
	b.unlock()
	if _, chunks := a.strategy.(chunker); chunks && moved && size >= leastHeldBack {
		a.awaitBriefly(a.ctx, copied, size)
	}
}

// awaitOutgrown holds back a loop of Free and Alloc. s has passed checkNeed, and may be nil.
func (a *Allocator) awaitOutgrown(ctx context.Context, s *Stream, size int) {
	if size < leastHeldBack || s == nil || s.Capturing() {
		return
	}
	if chunks, ok := a.strategy.(chunker); ok {
		a.awaitBriefly(ctx, chunks.Outrun(s.timeline, size), size)
	}
}

// awaitBriefly waits only for about as long as a copy of size bytes can take, since the stream may be waiting for the
// caller.
func (a *Allocator) awaitBriefly(ctx context.Context, m timeline.Mark, size int) {
	const bytesPerMicrosecond = 250
	if m.Known() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, min(time.Duration(size/bytesPerMicrosecond)*time.Microsecond, a.cfg.MaxWait))
	defer cancel()
	_ = m.Await(ctx) // The pool then grows instead.
}
