package core

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// shareable is the Pool strategy over chunks that can be exported. Other processes are in no stream's order, so all
// streams use the shared arena, where memory is reused only once its work has finished. Entries are not given the
// pool's pieces, so that no Free takes the warm path past this type.
type shareable struct {
	chunkedPool
	owner  *Allocator
	later  deferred // retires pieces when their work has finished
	sweeps deferred // drops chunks with only retired and free pieces, once pending frees have finished

	mu     lockrank.Mutex[lockrank.Chunks]
	chunks []*Chunk
	pieces map[uintptr]*sharedPiece
}

// sharedPiece is an allocation that has not been freed, or is retired.
type sharedPiece struct {
	pool.Piece
	chunk *Chunk
	size  int // rounded
	retirement
}

func (c *Config) checkShareable() error {
	if c.Kind != driver.GPU || c.Strategy != Pool || c.Resource != nil || c.PageSize > 0 {
		return errors.New("a Shareable allocator is a Pool of the driver's GPU memory, with no other Kind, Strategy, Resource or PageSize")
	}
	return nil
}

func (a *Allocator) useShareable() error {
	if err := a.cfg.checkShareable(); err != nil {
		return err
	}
	if err := a.dev.drv.Supports(driver.FeatureSharing); err != nil {
		return err
	}
	s := &shareable{owner: a, later: deferred{owner: a}, sweeps: deferred{owner: a}, pieces: map[uintptr]*sharedPiece{}}
	a.path = "chunks that other processes can map"
	p := pool.New(pool.Config{
		Device: a.dev.drv, Account: a.account, Freed: &a.dev.freed, Releases: &a.releases, Source: chunkSource{s}, FewChunks: true,
	}, &a.shared.Arena)
	p.SetChunkSize(a.cfg.ChunkSize)
	s.chunkedPool, a.strategy = chunkedPool{pooled{p}, p}, s
	return nil
}

func (s *shareable) alloc(_ *shard, _ *Stream, size int) (memory, error) {
	finished := s.later.finished.Load()
	piece, err := s.pool.Alloc(&s.owner.shared.Arena, nil, size)
	if short, ok := errors.AsType[*pool.Shortage](err); ok {
		short.Merge(s.later.forecastSince(finished))
	}
	if err != nil {
		return memory{}, err
	}
	addr := piece.Block.Addr
	s.mu.Lock()
	defer s.mu.Unlock()
	at := slices.IndexFunc(s.chunks, func(c *Chunk) bool { return addr-c.addr < uintptr(c.Size) })
	s.pieces[addr] = &sharedPiece{Piece: piece, chunk: s.chunks[at], size: pool.Round(size)}
	return memory{addr: addr, size: size}, nil
}

func (s *shareable) free(m memory, marks []timeline.Mark) {
	s.mu.Lock()
	p := s.pieces[m.addr]
	delete(s.pieces, m.addr)
	p.freed = true
	p.countRetired(+1)
	retired := p.claimed()
	s.mu.Unlock()
	if retired {
		s.retire(p, marks)
		return
	}
	p.Release(marks)
	// Read after the release: a concurrent retirement is then either seen here, or itself sees this piece as free.
	if p.chunk.hasRetired.Load() {
		s.sweeps.after(marks, 0, s.pool.DropRetired)
	}
}

// dropSpentChunks acts now, and again when the frees that are pending now have come back.
func (s *shareable) dropSpentChunks() {
	pending := s.pool.Marks()
	s.pool.DropRetired()
	if len(pending) > 0 {
		s.sweeps.after(pending, 0, s.pool.DropRetired)
	}
}

func (s *shareable) trim(size int) (pool.Forecast, error) {
	forecast := s.later.forecast()
	s.pool.DropRetired()
	trimmed, err := s.pool.Trim(size)
	forecast.Merge(trimmed)
	return forecast, err
}

func (s *shareable) marks() []timeline.Mark { return append(s.pool.Marks(), s.later.marks()...) }

func (s *shareable) close() {
	s.later.close()
	s.sweeps.close()
	s.pool.Close()
}

func (s *shareable) export(e *Export, addr, allocation uintptr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	piece := s.pieces[allocation]
	e.Chunk, e.Offset = piece.chunk, int(addr-piece.chunk.addr)
	e.Allocator, e.retire = s.owner, func(claim Claim) func() { return s.claim(piece, claim) }
}

func (a *Allocator) errNotShareable() error {
	source := a.String()
	if a.role == roleInternal {
		source = "Wrap or another process"
	}
	return fmt.Errorf("its memory is from %s and cannot be shared; allocate it from, or Clone it to, an allocator made with "+
		"AllocatorConfig{Shareable: true}", source)
}
