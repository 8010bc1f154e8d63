package share

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/control"
)

// ownersCatalog is the catalog of a server whose owner publishes the models itself.
type ownersCatalog struct {
	s       *Server
	clients map[string]int // under s.mu
}

func (c ownersCatalog) Names() []string {
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	return slices.Sorted(maps.Keys(c.s.models))
}

func (c ownersCatalog) Metadata(model string) (map[string]string, bool) {
	if g := c.s.currentGeneration(model); g != nil {
		return g.Metadata, true
	}
	return nil, false
}

func (c ownersCatalog) Use(_ context.Context, model string) (done func(), err error) {
	count := func(change int) {
		c.s.mu.Lock()
		defer c.s.mu.Unlock()
		if c.clients[model] += change; c.clients[model] == 0 {
			delete(c.clients, model)
		}
	}
	count(1)
	return func() { count(-1) }, nil
}

func (ownersCatalog) Change(context.Context, control.Request) error {
	return errors.New("this owner is a program that publishes its own models; only those of gpumem serve can be changed from outside")
}

func (c ownersCatalog) Status() (status control.Status) {
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.s.models)) {
		g := c.s.models[name]
		status.Models = append(status.Models, control.ModelStatus{
			Name: name, State: control.Loaded, Generation: g.Generation, Tensors: len(g.sorted), Bytes: g.bytes, Clients: c.clients[name],
		})
	}
	return status
}
