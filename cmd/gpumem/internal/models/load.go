package models

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/share"
)

// openAndLoad is adopt for a path, and records a failure. It needs m's turn.
func (c *Catalog) openAndLoad(ctx context.Context, m *model, path string, arrival time.Time, needed bool) error {
	source, err := c.cfg.Open(m.life, path)
	if err == nil {
		defer source.Close()
		err = c.adopt(ctx, m, source, arrival, needed)
	}
	if errors.Is(err, context.Canceled) {
		return err // Nobody wants it any more, which says nothing about the model.
	}
	if err != nil {
		c.cfg.Log.Warn("could not load", "model", m.name, "old_stays", m.current != nil, "error", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m.failure = err
	return err
}

// adopt makes source the model's, and loads it unless that can wait for a client. If it fails, the model is as it was.
// It needs m's turn.
func (c *Catalog) adopt(ctx context.Context, m *model, source *Source, arrival time.Time, needed bool) error {
	size := c.roomFor(source)
	if err := c.checkCanEverFit(m, size); err != nil {
		return err
	}
	var mem *memory
	if needed || !c.cfg.onDemand() {
		defer c.setActivity(m, "", 0)
		var err error
		if mem, err = c.reserve(ctx, m, size, arrival); err != nil {
			return err
		}
		if err := c.load(m, source, mem); err != nil {
			return errors.Join(err, c.closeMemory(mem))
		}
	}
	c.mu.Lock()
	old := m.takeOutOfService()
	m.listing, m.current = source.listing(), mem
	c.mu.Unlock()
	c.closeWhenReleased(old)
	return nil
}

// load fills mem and publishes it. It goes on if the client that asked leaves, or one that gives up early and tries
// again would never see a large model loaded.
func (c *Catalog) load(m *model, source *Source, mem *memory) error {
	defer mem.anchor.Free()
	start := time.Now()
	c.setActivity(m, control.Loading, 0)
	c.cfg.Log.Info("loading", "model", m.name, "path", source.Label, "size", bytesize.Format(source.Model.Size()))
	s, err := c.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	tensors, err := source.Load(m.life, s, mem.pool)
	if err != nil {
		return err
	}
	defer tensors.Free()
	whole := share.Model{Tensors: tensors, Metadata: source.Model.Metadata(), Config: source.Config}
	if mem.generation, err = c.server.PublishModel(m.life, m.name, whole); err != nil {
		return err
	}
	c.cfg.Log.Info("loaded", "model", m.name, "generation", mem.generation, "time", time.Since(start).Round(time.Millisecond))
	return nil
}

func (c *Catalog) setActivity(m *model, activity string, wanted int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m.activity, m.wanted = activity, wanted
}
