// Package models keeps the models of gpumem serve: it loads them, replaces them, and unloads idle ones to make room.
//
// Each generation of a model has an allocator of its own, so a client can read no other, and closing it returns all the
// memory. Locks are taken in this order: a model's turn, Catalog.placing, Catalog.mu. Unloading only tries for a turn.
package models

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/share"
)

// Config is how a catalog gets and keeps models. It needs Open and Log.
type Config struct {
	// Limit is the most bytes for all the models, or 0.
	Limit int
	// SharedBudget, unless it is 0, makes the server the keeper of so many bytes, with the models as one member.
	SharedBudget int
	// MaxWait is how long a request waits for room.
	MaxWait time.Duration
	// Open's context also covers the reads of the Source's load.
	Open func(ctx context.Context, path string) (*Source, error)
	Log  *slog.Logger
}

// onDemand reports whether a model loads at its first client, and others are unloaded if it needs their room. Otherwise a
// model loads when it is added, or fails.
func (cfg Config) onDemand() bool { return cfg.Limit > 0 || cfg.SharedBudget > 0 }

// Catalog is a server and its models. Any goroutine may use it.
type Catalog struct {
	cfg     Config
	dev     *gpumem.Device
	server  *share.Server
	budget  *gpumem.Budget // counts all the models' memory
	member  *share.Member  // nil with no shared budget
	life    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	placing  sync.Mutex    // held while room is made and set aside
	queue    []*waiter     // under placing, in order of arrival
	roomNews chan struct{} // wakes admitAsRoomComes

	mu       sync.Mutex
	models   map[string]*model
	memories map[*memory]struct{}
	clock    uint64 // counts uses, to order them
}

type model struct {
	name   string
	turn   chan struct{}   // full while the model is being loaded, unloaded or removed
	life   context.Context // ends when it is removed
	remove context.CancelFunc

	// These are under Catalog.mu. Only the holder of the turn changes the first two.
	listing
	current  *memory // nil if no generation is in service
	clients  int     // including those that wait for it
	lastUsed uint64
	activity string // control.Waiting, control.Loading or ""
	wanted   int    // bytes, while it is waiting
	failure  error  // of the last load
}

var errStopping = fmt.Errorf("the server is %w", gpumem.ErrClosed)

// Listen starts a server with no models. When ctx ends, loads and waits do; the catalog must still be closed.
func Listen(ctx context.Context, dev *gpumem.Device, socket string, cfg Config, opts ...share.ListenOption) (*Catalog, error) {
	c := &Catalog{
		cfg: cfg, dev: dev, budget: new(gpumem.Budget), roomNews: make(chan struct{}, 1),
		models: map[string]*model{}, memories: map[*memory]struct{}{},
	}
	c.life, c.stop = context.WithCancel(ctx)
	if err := c.listen(socket, append(slices.Clip(opts), control.WithCatalog(c).(share.ListenOption))); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.workers.Go(c.admitAsRoomComes)
	return c, nil
}

func (c *Catalog) listen(socket string, opts []share.ListenOption) (err error) {
	c.mu.Lock() // so that no client gets in before the server and the budget are set
	defer c.mu.Unlock()
	if c.cfg.SharedBudget > 0 {
		opts = append(opts, share.WithBudget(c.cfg.SharedBudget))
	}
	if c.server, err = share.Listen(c.dev, socket, opts...); err != nil {
		return err
	}
	if c.cfg.SharedBudget > 0 {
		if c.member, err = c.server.Join(c.life, share.MemberConfig{Name: memberName, Evict: func(lack int) { c.unloadFor(lack) }}); err != nil {
			return err
		}
		c.budget = c.member.Budget()
	}
	return c.budget.SetLimit(c.cfg.Limit)
}

// Server is for reading the status. It closes with the catalog.
func (c *Catalog) Server() *share.Server { return c.server }

// Close ends the server and gives back the models' memory. Clients keep what they have taken. The caller's own calls
// must have returned.
func (c *Catalog) Close() error {
	c.stop()
	err := errors.Join(c.leaveBudget(), c.server.Close())
	c.workers.Wait()
	c.mu.Lock()
	memories := slices.Collect(maps.Keys(c.memories))
	c.mu.Unlock()
	for _, mem := range memories {
		err = errors.Join(err, c.closeMemory(mem))
	}
	return err
}

// Names implements [control.Catalog].
func (c *Catalog) Names() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(c.models))
}

// Metadata implements [control.Catalog].
func (c *Catalog) Metadata(name string) (metadata map[string]string, offered bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m := c.models[name]; m != nil {
		return m.metadata, true
	}
	return nil, false
}

func (c *Catalog) find(name string) (*model, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m := c.models[name]; m != nil {
		return m, nil
	}
	return nil, notFound(name)
}

func notFound(name string) error {
	return fmt.Errorf("the model %.200q is %w; gpumem status lists those that are", name, share.ErrNotFound)
}

// Use implements [control.Catalog]. A model that is in service needs no turn, so a reload holds up none of its clients.
func (c *Catalog) Use(ctx context.Context, name string) (done func(), err error) {
	arrival := time.Now()
	m, err := c.find(name)
	if err != nil {
		return nil, err
	}
	if inService := c.countClient(m, 1); !inService {
		err = c.inTurn(ctx, m, func(ctx context.Context) error {
			if m.current != nil {
				return nil // An earlier client has loaded it.
			}
			return c.openAndLoad(ctx, m, m.path, arrival, true)
		})
	}
	if err != nil {
		c.countClient(m, -1)
		return nil, fmt.Errorf("load the model %q: %w", name, err)
	}
	return func() { c.countClient(m, -1) }, nil
}

func (c *Catalog) countClient(m *model, change int) (inService bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clock++
	if m.clients, m.lastUsed = m.clients+change, c.clock; m.clients == 0 {
		c.lookForRoom()
	}
	return m.current != nil
}

// inTurn runs work with m's turn, and with a context that also ends if m is removed.
func (c *Catalog) inTurn(ctx context.Context, m *model, work func(context.Context) error) error {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return c.whileOffered(ctx, m, work)
}

func (c *Catalog) whileOffered(ctx context.Context, m *model, work func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	err := m.life.Err()
	if err == nil {
		err = work(ctx)
	}
	switch {
	case err != nil && c.life.Err() != nil:
		return errStopping
	case err != nil && m.life.Err() != nil:
		return fmt.Errorf("it was removed, and is %w", share.ErrNotFound)
	}
	return err
}
