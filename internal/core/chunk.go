package core

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
)

// lastChunkID only makes names, which must differ between the chunks of any two allocators.
var lastChunkID atomic.Uint64

// Chunk is one exportable page of a shareable allocator.
type Chunk struct {
	ID   uint64 // never used again
	Size int

	drv        driver.Sharing
	page       driver.Page
	addr       uintptr
	hasRetired atomic.Bool     // a piece of it has been retired
	retired    [claimCount]int // the bytes that are, by cause; under shareable.mu
}

// File is a new descriptor for another process. The caller has an Export in the chunk.
func (c *Chunk) File(writable bool) (*os.File, error) { return c.drv.ExportPage(c.page, writable) }

// chunkSource is the pool.Source of a shareable allocator.
type chunkSource struct{ s *shareable }

func (c chunkSource) Round(size int) int { return bytesize.RoundUp(size, c.s.owner.dev.info.PageSize) }

func (c chunkSource) Alloc(size int) (uintptr, func() error, error) {
	s, d := c.s, c.s.owner.dev
	page, err := d.drv.Optional().CreateSharedPage(size)
	if err != nil {
		return 0, nil, err
	}
	chunk := &Chunk{ID: lastChunkID.Add(1), Size: size, drv: d.drv.Optional().Sharing, page: page}
	undo := &backlog.Steps{func() error { return d.drv.Optional().ReleasePage(page) }}
	if chunk.addr, err = d.MapPage(page, size, d.drv.Optional().Grant, undo); err == nil {
		err = d.zero(chunk.addr, size)
	}
	if err != nil {
		s.owner.releases.Do(undo.Run)
		return 0, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chunks = append(s.chunks, chunk)
	return chunk.addr, func() error {
		s.mu.Lock()
		s.chunks = slices.DeleteFunc(s.chunks, func(other *Chunk) bool { return other == chunk })
		s.mu.Unlock()
		return undo.Run()
	}, nil
}

// zero keeps what a GPU's page held before from the processes that will map it.
func (d *Device) zero(addr uintptr, size int) error {
	if d.info.ZeroedPages {
		return nil
	}
	s, err := d.NewStream(0)
	if err != nil {
		return err
	}
	const width = 4
	err = s.timeline.Queue(func(handle driver.Stream) error { return d.drv.Fill(handle, addr, 0, width, size/width) })
	if err = errors.Join(err, AwaitAll([]timeline.Mark{s.timeline.Now()}), tryThrice(s.Close), d.latch.Err()); err != nil {
		return fmt.Errorf("zero a new chunk: %w", err)
	}
	return nil
}

// MapPage gives a page addresses of its own. Whether or not it fails, undo has what it did.
func (d *Device) MapPage(page driver.Page, size int, grant func(uintptr, int) error, undo *backlog.Steps) (uintptr, error) {
	addr, err := d.drv.Optional().Reserve(size)
	if err != nil {
		return 0, err
	}
	undo.Add(func() error { return d.drv.Optional().Unreserve(addr, size) })
	if err := d.drv.Optional().Map(addr, size, page); err != nil {
		return 0, err
	}
	undo.Add(func() error { return d.drv.Optional().Unmap(addr, size) })
	return addr, grant(addr, size)
}
