package core

import (
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// strategy is where an allocator's memory comes from and goes back to.
type strategy interface {
	// alloc never waits for a stream. Its error is a *pool.Shortage when memory is all that it lacks.
	alloc(sh *shard, s *Stream, size int) (memory, error)
	// free takes m back once the marks are reached. It may reorder marks, and does not keep them.
	free(m memory, marks []timeline.Mark)
	// trim gives back up to size bytes that are idle now.
	trim(size int) (pool.Forecast, error)
	// marks covers the work that may still touch freed memory.
	marks() []timeline.Mark
	// tally gives what is retired, and what is pending outside the arenas. It makes no driver call.
	tally() Breakdown
	// close gives everything back, once all memory has been freed and the marks have been reached.
	close()
}

// memory is what a strategy hands out.
type memory struct {
	addr  uintptr
	size  int    // as requested
	ready uint64 // the ticket of the allocating stream from which others may use it

	piece     pool.Piece   // Pool
	temporary *temporary   // Pool, for a piece that was allocated inside a capture
	anchors   *shard       // for no memory, but the life of a graph shard
	span      *pool.Span   // Pool, for a buffer that grows in place
	most      int          // the largest size that the span can grow to
	forGraphs bool         // see Need
	home      *Stream      // DriverPool
	release   func() error // Direct, and wrapped memory
}

// readyMark covers the last owner's work on memory that was taken for s.
func (m *memory) readyMark(s *Stream) timeline.Mark {
	if m.ready == 0 {
		return timeline.Mark{}
	}
	return timeline.Mark{Timeline: s.timeline, Ticket: m.ready}
}

// The interfaces below are what only some strategies can do.

// reserver takes memory ahead of need.
type reserver interface {
	reserve(size int) error
}

// streamCacher gives each stream an arena of its own, inside the stream's shard. A warm Alloc or Free goes straight to
// an arena, and is the only use of a strategy that passes its interfaces by. Graphs get arenas too. Package pool
// documents the methods.
type streamCacher interface {
	Attach(a *pool.Arena, stream *timeline.Timeline)
	Detach(a *pool.Arena)

	AttachGraph(a *pool.Arena)
	Seal(a *pool.Arena)
	Dissolve(a *pool.Arena, launches []timeline.Mark)
}

// segmentLister can say what each byte of its memory is doing.
type segmentLister interface {
	Segments() []pool.Segment
	Locate(addr uintptr, size int) (touches, inSpan bool)
}

// chunker takes its memory in chunks of a size that can be set.
type chunker interface {
	ChunkSize() int
	SetChunkSize(size int)
	Outrun(stream *timeline.Timeline, size int) timeline.Mark
}

// pager maps and unmaps pages under addresses that stay, which growing in place and sleeping need. Package pool
// documents the methods.
type pager interface {
	PageMoves() int64
	NewSpan(most int) (*pool.Span, error)

	Freeze()
	Live() []pool.Extent
	Drop(pool.Extent) error
	DropAll() error
	Refill(mapped func(pool.Extent) error) error
	RefillExtent(pool.Extent) error
	Thaw()
	SetCopying(end timeline.Mark)
	Copying() timeline.Mark
}

// exporter has memory that other processes can map.
type exporter interface {
	// export fills in where e's buffer lies, given its address and that of its whole allocation.
	export(e *Export, addr, allocation uintptr)
}
