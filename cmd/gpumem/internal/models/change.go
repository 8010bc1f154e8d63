package models

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/control"
)

// Change implements [control.Catalog]. A reload that names no model is for each in turn.
func (c *Catalog) Change(ctx context.Context, r control.Request) (err error) {
	switch {
	case r.Op == control.OpAdd:
		err = c.openAndAdd(ctx, r.Model, r.Path)
	case r.Op == control.OpRemove:
		err = c.remove(r.Model)
	case r.Model == "" && r.Path == "":
		for _, name := range c.Names() {
			err = errors.Join(err, c.reload(ctx, name, ""))
		}
	default:
		err = c.reload(ctx, r.Model, r.Path)
	}
	return err
}

func (c *Catalog) openAndAdd(ctx context.Context, name, path string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	source, err := c.cfg.Open(c.life, path)
	if err != nil {
		c.cfg.Log.Warn("could not add", "model", name, "error", err)
		return fmt.Errorf("add the model %q: %w", name, err)
	}
	defer source.Close()
	return c.Add(ctx, name, source)
}

// Add offers a model under a name that has passed [CheckName]. It does not close the source.
func (c *Catalog) Add(ctx context.Context, name string, source *Source) error {
	m := &model{name: name, turn: make(chan struct{}, 1), listing: source.listing()}
	m.turn <- struct{}{}
	defer func() { <-m.turn }()
	if !c.insert(m) {
		return fmt.Errorf("there is a model %q already; gpumem reload replaces it", name)
	}
	err := c.whileOffered(ctx, m, func(ctx context.Context) error { return c.adopt(ctx, m, source, time.Now(), false) })
	if err != nil {
		c.forget(m)
		c.cfg.Log.Warn("could not add", "model", name, "error", err)
		return fmt.Errorf("add the model %q: %w", name, err)
	}
	c.cfg.Log.Info("added", "model", name, "path", source.Label)
	return nil
}

func (c *Catalog) insert(m *model) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.models[m.name] != nil {
		return false
	}
	m.life, m.remove = context.WithCancel(c.life)
	c.models[m.name] = m
	return true
}

// forget needs m's turn. The name may be another model's by now.
func (c *Catalog) forget(m *model) {
	m.remove()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.models[m.name] == m {
		delete(c.models, m.name)
	}
}

func (c *Catalog) remove(name string) error {
	m, err := c.find(name)
	if err != nil {
		return err
	}
	m.remove() // It ends any load or wait that has the turn.
	m.turn <- struct{}{}
	defer func() { <-m.turn }()
	c.mu.Lock()
	mem := m.takeOutOfService()
	c.mu.Unlock()
	c.withdraw(mem)
	c.forget(m)
	c.cfg.Log.Info("removed", "model", name)
	return nil
}

// reload reads the model from path, or if that is "" from where it came.
func (c *Catalog) reload(ctx context.Context, name, path string) error {
	m, err := c.find(name)
	if err != nil {
		return err
	}
	kept := ""
	err = c.inTurn(ctx, m, func(ctx context.Context) error {
		if m.current != nil {
			kept = fmt.Sprintf(", so generation %d stays in service", m.current.generation)
		}
		return c.openAndLoad(ctx, m, cmp.Or(path, m.path), time.Now(), m.current != nil)
	})
	if err != nil && m.life.Err() != nil {
		kept = ""
	}
	if err != nil {
		return fmt.Errorf("the model %q could not be reloaded%s: %w", name, kept, err)
	}
	return nil
}
