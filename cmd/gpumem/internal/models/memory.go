package models

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const alignment = 256

// memory is the allocator of one generation of a model.
type memory struct {
	model string
	size  int
	pool  *gpumem.Allocator
	// anchor keeps the chunk until the tensors are in it. An idle chunk would go to the next allocator that runs short.
	anchor     gpumem.Buffer
	generation uint64
	old        bool // out of service; under Catalog.mu
}

// roomFor is the size of one chunk for the whole model, which a client then maps in one step.
func (c *Catalog) roomFor(source *Source) int {
	return bytesize.RoundUp(source.Model.Size()+alignment*(source.Model.Len()+1), (*core.Device)(c.dev).Info().PageSize)
}

// newMemory makes an allocator that has one chunk. If models load on demand, it waits for that until ctx ends.
func (c *Catalog) newMemory(ctx context.Context, model string, size int) (*memory, error) {
	pool, err := c.dev.NewAllocator(gpumem.AllocatorConfig{Name: "model " + model, Shareable: true, Budget: c.budget, ChunkSize: size})
	if err != nil {
		return nil, err
	}
	mem := &memory{model: model, size: size, pool: pool}
	if err := c.takeChunk(ctx, mem); err != nil {
		return nil, errors.Join(err, mem.anchor.Free(), pool.Close())
	}
	return mem, nil
}

// takeChunk fills the chunk with two buffers and frees the large one. AllocatorConfig.Reserve would not wait with a context,
// and would leave the chunk idle for a moment.
func (c *Catalog) takeChunk(ctx context.Context, mem *memory) error {
	s, err := c.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	var rest gpumem.Buffer
	if c.cfg.onDemand() {
		if err = mem.pool.SetEvictor(func(gpumem.Shortfall) bool { return c.unloadForDevice(mem.size) }); err == nil {
			rest, err = mem.pool.AllocWait(ctx, s, mem.size-alignment)
		}
	} else {
		rest, err = mem.pool.Alloc(s, mem.size-alignment)
	}
	if err != nil {
		return err
	}
	mem.anchor, err = mem.pool.Alloc(s, alignment)
	return errors.Join(err, rest.Free(), mem.pool.SetEvictor(nil), s.Sync(ctx))
}

// track counts mem, unless it is nil.
func (c *Catalog) track(mem *memory) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if mem != nil {
		c.memories[mem] = struct{}{}
	}
}

// closeMemory fails with [gpumem.ErrBusy], and changes nothing, while a client has a lease in it.
func (c *Catalog) closeMemory(mem *memory) error {
	err := mem.pool.Close()
	if !errors.Is(err, gpumem.ErrBusy) {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.memories, mem)
	}
	return err
}

// takeOutOfService returns the memory that was in service, or nil. It needs m's turn and Catalog.mu.
func (m *model) takeOutOfService() *memory {
	mem := m.current
	if m.current = nil; mem != nil {
		mem.old = true
	}
	return mem
}

// withdraw ends the offer of what takeOutOfService returned, and reports the bytes that came back at once. It needs the
// model's turn.
func (c *Catalog) withdraw(mem *memory) (freed int) {
	if mem != nil {
		_ = c.server.WithdrawModel(mem.model) // It fails only if the server has closed, which withdraws everything.
	}
	return c.closeWhenReleased(mem)
}

// closeWhenReleased closes mem, if that is not nil, now or once its clients have let go.
func (c *Catalog) closeWhenReleased(mem *memory) (freed int) {
	switch {
	case mem == nil:
		return 0
	case c.tryToClose(mem):
		return mem.size
	}
	c.workers.Go(func() {
		for !c.tryToClose(mem) {
			select {
			case <-time.After(pollInterval):
			case <-c.life.Done():
				return
			}
		}
	})
	return 0
}

func (c *Catalog) tryToClose(mem *memory) bool {
	switch err := c.closeMemory(mem); {
	case errors.Is(err, gpumem.ErrBusy):
		return false
	case err != nil:
		c.cfg.Log.Warn("could not free cleanly", "model", mem.model, "generation", mem.generation, "error", err)
	default:
		c.cfg.Log.Info("freed", "model", mem.model, "generation", mem.generation, "size", bytesize.Format(mem.size))
	}
	return true
}
