package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// pooled is what all forms of the Pool strategy share.
type pooled struct{ pool *pool.Pool }

// pagedPool is the Pool strategy over GPU pages.
type pagedPool struct {
	pooled
	streamCacher
	pager
}

// chunkedGPUPool is the Pool strategy over chunks of GPU memory.
type chunkedGPUPool struct {
	pooled
	streamCacher
	chunker
}

// chunkedPool is the Pool strategy over memory that the CPU or another process can touch. Neither follows stream
// order, so the memory is reused only once its work has finished, and one arena serves every stream.
type chunkedPool struct {
	pooled
	chunker
}

func (a *Allocator) usePool() error {
	pageSize, whyChunks, err := a.cfg.pageSize(a.dev.drv)
	if err != nil {
		return err
	}
	a.cfg.PageSize = pageSize
	a.path, a.reason = "chunks", whyChunks
	if pageSize > 0 {
		a.path = "pages of " + bytesize.Format(pageSize)
	}
	p := pool.New(pool.Config{
		Device: a.dev.drv, Account: a.account, Freed: &a.dev.freed, Releases: &a.releases,
		PageSize: pageSize, Addresses: &a.dev.addresses, Source: a.source(),
	}, &a.shared.Arena)
	p.SetChunkSize(a.cfg.ChunkSize)
	a.shared.ordered = a.cfg.Kind == driver.GPU
	switch {
	case pageSize > 0:
		a.strategy = pagedPool{pooled{p}, p, p}
	case a.cfg.Kind == driver.GPU:
		a.strategy = chunkedGPUPool{pooled{p}, p, p}
	default:
		a.strategy = chunkedPool{pooled{p}, p}
	}
	return nil
}

func (p pooled) alloc(sh *shard, s *Stream, size int) (memory, error) {
	var line *timeline.Timeline
	if s != nil && sh != sh.alloc.shared {
		line = s.timeline
	}
	piece, err := p.pool.Alloc(&sh.Arena, line, size)
	if errors.Is(err, pool.ErrDetached) {
		err = errStreamClosed
	}
	if err != nil {
		return memory{}, err
	}
	if piece.Arena == &sh.Arena {
		sh.noteActive()
	}
	return memory{addr: piece.Block.Addr, size: size, ready: piece.Block.Stamp, piece: piece}, nil
}

func (pooled) free(m memory, marks []timeline.Mark) { m.piece.Release(marks) }

func (p pooled) reserve(size int) error { return p.pool.Reserve(size) }

func (p pooled) trim(size int) (pool.Forecast, error) { return p.pool.Trim(size) }

func (p pooled) marks() []timeline.Mark { return p.pool.Marks() }

func (p pooled) tally() Breakdown { return Breakdown{Pending: p.pool.Leaving()} }

func (p pooled) close() { p.pool.Close() }

func (p pooled) Segments() []pool.Segment { return p.pool.Segments() }

func (p pooled) Locate(addr uintptr, size int) (touches, inSpan bool) {
	return p.pool.Locate(addr, size)
}

// Locate is pool.Pool.Locate. Nothing touches a closed allocator, or one that is no pool.
func (a *Allocator) Locate(addr uintptr, size int) (touches, inSpan bool) {
	lister, ok := a.strategy.(segmentLister)
	if !ok || !a.gate.enter() {
		return false, false
	}
	defer a.exit()
	return lister.Locate(addr, size)
}

// Segments lists a pool's memory.
func (a *Allocator) Segments() ([]pool.Segment, error) {
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.exit()
	lister, ok := a.strategy.(segmentLister)
	if !ok {
		return nil, fmt.Errorf("%w: only the Pool strategy has segments", errors.ErrUnsupported)
	}
	return lister.Segments(), nil
}

// ChunkSize is 0 unless a chunk size is set.
func (a *Allocator) ChunkSize() int {
	if a != nil {
		if chunks, ok := a.strategy.(chunker); ok {
			return chunks.ChunkSize()
		}
	}
	return 0
}

// SetChunkSize sets the least size of later chunks.
func (a *Allocator) SetChunkSize(size int) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	chunks, ok := a.strategy.(chunker)
	if !ok {
		return fmt.Errorf("%w: it is made of %s, not chunks", errors.ErrUnsupported, a.path)
	}
	if err := CheckSize("the chunk size", size); err != nil {
		return err
	}
	chunks.SetChunkSize(size)
	return nil
}

// UsesVirtualMemory reports whether the allocator maps its memory itself, rather than take whole allocations.
func (a *Allocator) UsesVirtualMemory() bool { return a.cfg.PageSize > 0 || a.cfg.Shareable }
