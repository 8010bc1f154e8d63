package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// pooled is the Pool strategy.
type pooled struct{ *pool.Pool }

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
	a.pool = pool.New(pool.Config{
		Device: a.dev.drv, Account: a.account, Freed: &a.dev.freed, Releases: &a.releases,
		PageSize: pageSize, Addresses: &a.dev.addresses, Source: a.source(),
	}, &a.shared.Arena)
	a.pool.SetChunkSize(a.cfg.ChunkSize)
	a.strategy = pooled{a.pool}
	return nil
}

func (p pooled) alloc(sh *shard, s *Stream, size int) (memory, error) {
	piece, err := p.Alloc(&sh.Arena, size)
	if err != nil {
		return memory{}, err
	}
	m := memory{addr: piece.Block.Addr, size: size, piece: piece}
	ready := piece.Ready()
	switch {
	case ready.Known():
	case ready.Timeline == s.timeline:
		m.ready = ready.Ticket
	default:
		// The stream was closed during the call, and another has taken its arena over.
		piece.Release(nil)
		return memory{}, errStreamClosed
	}
	return m, nil
}

func (pooled) free(m memory, marks []timeline.Mark) { m.piece.Release(marks) }

func (p pooled) reserve(size int) error { return p.Reserve(size) }

func (p pooled) trim(size int) (pool.Forecast, error) { return p.Trim(size) }

func (p pooled) marks() []timeline.Mark { return p.Marks() }

func (p pooled) close() { p.Close() }

// Segments lists a pool's memory.
func (a *Allocator) Segments() ([]pool.Segment, error) {
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.exit()
	if a.pool == nil {
		return nil, fmt.Errorf("%w: only the Pool strategy has segments", errors.ErrUnsupported)
	}
	return a.pool.Segments(), nil
}

// ChunkSize is 0 unless a chunk size is set.
func (a *Allocator) ChunkSize() int {
	if a == nil || a.pool == nil {
		return 0
	}
	return a.pool.ChunkSize()
}

// SetChunkSize sets the least size of later chunks.
func (a *Allocator) SetChunkSize(size int) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if a.pool == nil || a.cfg.PageSize > 0 {
		return fmt.Errorf("%w: it is made of %s, not chunks", errors.ErrUnsupported, a.path)
	}
	if err := CheckSize("the chunk size", size); err != nil {
		return err
	}
	a.pool.SetChunkSize(size)
	return nil
}
