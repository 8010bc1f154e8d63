package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Model is a set of tensors that is published, replaced and taken as one, such as a network's weights or an adapter.
type Model struct {
	Tensors map[string]gpumem.Tensor
	// Metadata reaches clients together with that of [WithMetadata], which it overrides.
	Metadata map[string]string
	// Config is up to 4 MiB of any bytes, such as a config.json.
	Config []byte
	// Generation is set by [Client.TakeModel], and ignored by [Server.PublishModel].
	Generation uint64

	_ struct{}
}

// Free frees the tensors and empties the map, so freeing again does nothing.
func (m Model) Free() error {
	var first error
	for _, t := range m.Tensors {
		first = cmp.Or(first, t.Free())
	}
	clear(m.Tensors)
	return first
}

// generation is one version of a model. Nothing in it changes once it is published.
type generation struct {
	description
	byName map[string]*publication
	sorted []*publication
	bytes  int
	// current ends when the generation is replaced or withdrawn.
	current context.Context
	end     context.CancelFunc
}

// drop gives up the server's own references. A nil generation has none.
func (g *generation) drop() {
	if g != nil {
		g.end()
		unrefAll(g.sorted)
	}
}

// PublishModel offers a model under a name, and replaces in one step any that has the name: no take gets tensors of
// both. Clients keep what they have taken of the old one until they release it. If it fails, nothing has changed.
//
// It returns the model's generation, which is above every earlier one of this server. The tensors are treated as in
// [Server.Publish]. A client can read beyond its tensors, so give each model an allocator of its own if that matters.
func (s *Server) PublishModel(ctx context.Context, name string, m Model, opts ...PublishOption) (generation uint64, err error) {
	g, err := s.newGeneration(ctx, name, m, opts)
	if err == nil {
		generation, err = s.replaceModel(name, g)
	}
	return generation, fail(err, "publish the model %.200q", name)
}

func (s *Server) newGeneration(ctx context.Context, name string, m Model, opts []PublishOption) (*generation, error) {
	if s == nil || s.dev == nil {
		return nil, errNoServer
	}
	if err := cmp.Or(callargs.CheckContext(ctx), checkModelName(name)); err != nil {
		return nil, err
	}
	if len(m.Config) > control.MaxConfig {
		return nil, fmt.Errorf("its config has %d bytes, and the limit is %s", len(m.Config), bytesize.Format(control.MaxConfig))
	}
	g := &generation{byName: make(map[string]*publication, len(m.Tensors))}
	g.Config, g.Metadata = slices.Clone(m.Config), map[string]string{}
	maps.Copy(g.Metadata, s.settings.metadata)
	maps.Copy(g.Metadata, m.Metadata)
	largest := s.greeting()
	largest.Model, largest.description = name, g.description
	if _, err := encodeFrame(largest); err != nil {
		return nil, fmt.Errorf("the metadata is too large: %w", err)
	}
	for _, tensor := range slices.Sorted(maps.Keys(m.Tensors)) {
		p, err := s.newPublication(ctx, tensor, m.Tensors[tensor], opts)
		if err != nil {
			unrefAll(g.sorted)
			return nil, fmt.Errorf("tensor %.200q: %w", tensor, err)
		}
		g.byName[tensor], g.sorted, g.bytes = p, append(g.sorted, p), g.bytes+p.info.Size
	}
	g.current, g.end = context.WithCancel(context.Background())
	return g, nil
}

func checkModelName(name string) error {
	if name == "" {
		return errors.New("a model needs a name")
	}
	return checkName(name)
}

func (s *Server) replaceModel(name string, g *generation) (uint64, error) {
	s.mu.Lock()
	if s.models == nil {
		s.mu.Unlock()
		g.drop()
		return 0, errServerClosed
	}
	old := s.models[name]
	s.lastGeneration++
	g.Generation, s.models[name] = s.lastGeneration, g
	s.mu.Unlock()
	old.drop()
	return g.Generation, nil
}

// WithdrawModel ends the offer of a model, or fails with [ErrNotFound]. Clients keep what they have taken until they
// release it.
func (s *Server) WithdrawModel(name string) error {
	g, err := remove(s, name, func() map[string]*generation { return s.models })
	g.drop()
	return fail(err, "withdraw the model %.200q", name)
}

// currentGeneration is nil if the model is not published.
func (s *Server) currentGeneration(model string) *generation {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.models[model]
}
