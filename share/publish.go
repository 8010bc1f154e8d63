package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"unicode/utf8"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// publication is one tensor under one name. It holds the memory while it is published or leased.
type publication struct {
	info   tensorInfo
	export *core.Export
	serial uint64
	refs   atomic.Int64
}

func (p *publication) unref() {
	if p.refs.Add(-1) == 0 {
		p.export.Release()
	}
}

// PublishOption is a setting of [Server.Publish].
type PublishOption func(*publishSettings)

type publishSettings struct{ writable bool }

// WithWrite lets clients write. What they map for writing is the whole chunk that the tensor lies in, so keep
// read-only tensors in another allocator if that matters.
func WithWrite() PublishOption { return func(s *publishSettings) { s.writable = true } }

// Publish offers a tensor or a view, read-only by default, under a name that is not in use. Its memory must come from
// a [gpumem.AllocatorConfig.Shareable] allocator. To publish a plain buffer, give it to [gpumem.AsTensor] as Uint8.
//
// Publish waits for the work queued on that memory so far, so clients see those writes; later ones need a [Channel].
// It holds the memory until the name is withdrawn and every client has released it, so the caller may Free it at once.
// Until then its allocator cannot close or sleep, so close the server before the allocator.
func (s *Server) Publish(ctx context.Context, name string, t gpumem.Tensor, opts ...PublishOption) error {
	return fail(s.publish(ctx, name, t, opts), "publish %.200q", name)
}

func (s *Server) publish(ctx context.Context, name string, t gpumem.Tensor, opts []PublishOption) error {
	p, err := s.newPublication(ctx, name, t, opts)
	if err != nil {
		return err
	}
	if err = s.add(p); err != nil {
		p.unref()
	}
	return err
}

// newPublication holds t's memory, with one reference.
func (s *Server) newPublication(ctx context.Context, name string, t gpumem.Tensor, opts []PublishOption) (*publication, error) {
	settings := callargs.Apply(publishSettings{}, opts)
	b := t.Buffer()
	info := tensorInfo{Name: name, DType: t.DType().String(), Shape: t.Shape(), Size: b.Len(), Writable: settings.writable}
	if err := cmp.Or(callargs.CheckContext(ctx), s.checkOffer(info, b)); err != nil {
		return nil, err
	}
	export, err := core.Handle(b).Buffer().Export(ctx)
	if err != nil {
		return nil, err
	}
	p := &publication{info: info, export: export}
	p.refs.Store(1)
	return p, nil
}

func (s *Server) checkOffer(info tensorInfo, b gpumem.Buffer) error {
	switch owner := (*core.Device)(b.Device()); {
	case s == nil || s.dev == nil:
		return errNoServer
	case owner != nil && owner != s.dev:
		return fmt.Errorf("it belongs to another device than the server's, %s", s.dev.Info().Name())
	case info.Writable && b.ReadOnly():
		return gpumem.ErrReadOnly
	}
	return checkName(info.Name)
}

func checkName(name string) error {
	if len(name) > maxName || !utf8.ValidString(name) {
		return fmt.Errorf("a name must be UTF-8 of at most %d bytes", maxName)
	}
	return nil
}

func (s *Server) add(p *publication) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.published == nil:
		return errServerClosed
	case s.published[p.info.Name] != nil:
		return errors.New("the name is in use; Withdraw it first")
	}
	s.serial++
	p.serial, s.published[p.info.Name] = s.serial, p
	return nil
}

// Withdraw ends the offer and frees the name, or fails with [ErrNotFound]. Clients that have taken the tensor keep it
// until they release it.
func (s *Server) Withdraw(name string) error {
	p, err := remove(s, name, func() map[string]*publication { return s.published })
	if err == nil {
		p.unref()
	}
	return fail(err, "withdraw %.200q", name)
}

// remove takes a name from one of the server's maps, which are nil once it has closed.
func remove[T any](s *Server, name string, from func() map[string]*T) (*T, error) {
	if s == nil || s.dev == nil {
		return nil, errNoServer
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch offers := from(); {
	case offers == nil:
		return nil, errServerClosed
	case offers[name] == nil:
		return nil, ErrNotFound
	default:
		defer delete(offers, name)
		return offers[name], nil
	}
}

// refPublications finds the named publications of a model, or all, as they are at one moment. The model "" is the tensors
// that are published one by one. The caller unrefs each.
func (s *Server) refPublications(model string, names []string, all bool) (found []*publication, _ description, refused *refusal) {
	s.mu.Lock()
	g := s.models[model]
	if g == nil && model != "" {
		s.mu.Unlock()
		return nil, description{}, s.noSuchModel(model)
	}
	defer s.mu.Unlock()
	byName, about := s.published, description{Metadata: s.settings.metadata}
	if g != nil {
		byName, about = g.byName, g.description
	}
	switch {
	case all && g != nil:
		names, found = nil, g.sorted
	case all:
		names, found = nil, slices.SortedFunc(maps.Values(byName), func(a, b *publication) int { return cmp.Compare(a.serial, b.serial) })
	}
	for _, name := range names {
		p := byName[name]
		if p == nil {
			return nil, about, &refusal{codeNotFound, fmt.Sprintf("%.200q is not published", name)}
		}
		found = append(found, p)
	}
	for _, p := range found {
		p.refs.Add(1)
	}
	return found, about, nil
}

func unrefAll(list []*publication) {
	for _, p := range list {
		p.unref()
	}
}
