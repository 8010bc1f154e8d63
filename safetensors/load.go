package safetensors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Tensors are loaded tensors by name. Each is an owner, which may be freed on its own and deleted from the map.
type Tensors map[string]gpumem.Tensor

// Free frees the tensors and empties the map, so freeing again does nothing.
func (ts Tensors) Free() error {
	var first error
	for name, t := range ts {
		first = cmp.Or(first, inTensor(name, t.Free()))
	}
	clear(ts)
	return first
}

// Load takes a tensor from a for each of the model's, fills them in the order of s, and waits until that is done.
// Names, parts and the room in a are checked before any memory is taken. A load that fails or is cancelled frees all
// that it took.
//
// An empty tensor may have extents whose product no [gpumem.Tensor] can have. Those extents are loaded as 0.
//
// A model that is too large fails with [gpumem.ErrOutOfMemory]. If a has an evictor, only one that could never fit is
// refused before it is read. The limits at the time of the call count, and swap space does not.
func (m *Model) Load(ctx context.Context, s *gpumem.Stream, a *gpumem.Allocator, opts ...LoadOption) (Tensors, error) {
	if m == nil {
		return nil, errNoModel
	}
	p, err := m.plan(callargs.Apply(loadSettings{}, opts))
	if err == nil {
		err = cmp.Or(callargs.CheckContext(ctx), (*core.Stream)(s).Check(), p.checkFit(a))
	}
	if err != nil {
		return nil, m.loadError(err)
	}
	tensors, complete := make(Tensors, len(p.items)), false
	defer func() {
		if !complete {
			_ = tensors.Free() // The error that ended the load is the one to report.
		}
	}()
	// Tensors are allocated one by one, so that the pages of the later ones are mapped while the earlier ones are copied.
	err = m.fill(ctx, s, p, func(it *item) (gpumem.Tensor, error) {
		t, err := a.NewTensor(s, it.conversion.To, it.dims...)
		if err == nil {
			tensors[it.name()] = t
		}
		return t, err
	})
	if err != nil {
		return nil, m.loadError(err)
	}
	complete = true
	return tensors, nil
}

// LoadInto fills tensors or views that exist already, in the order of s, and waits until that is done. Each must have
// the type and shape of the model's tensor of its name, or of the chosen part, unless [WithConversion] or
// [WithCorners] allows another. None may overlap another. The model's other tensors are left out; [WithNames] and
// [WithFilter] leave out some of dst too.
//
// All of that is checked before anything is written. After a later error, dst may hold some of the new values.
func (m *Model) LoadInto(ctx context.Context, s *gpumem.Stream, dst map[string]gpumem.Tensor, opts ...LoadOption) error {
	if m == nil {
		return errNoModel
	}
	settings := callargs.Apply(loadSettings{}, opts)
	if !settings.named {
		settings.named, settings.names = true, slices.Collect(maps.Keys(dst))
	}
	p, err := m.plan(settings)
	if err == nil {
		err = cmp.Or(callargs.CheckContext(ctx), p.checkDestinations((*core.Stream)(s), dst))
	}
	if err == nil {
		err = m.fill(ctx, s, p, func(it *item) (gpumem.Tensor, error) { return dst[it.name()], nil })
	}
	return m.loadError(err)
}

var errNoModel = errors.New("gpumem: load: the model is nil; get one from Open or NewModel")

func (m *Model) loadError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: load %s: %w", m.name, err)
}

func (m *Model) fill(ctx context.Context, s *gpumem.Stream, p *plan, destination func(*item) (gpumem.Tensor, error)) error {
	routes, err := m.chooseRoutes(p)
	if err != nil {
		return err
	}
	loads := func(yield func(ops.LoadItem, error) bool) {
		for i := range p.items {
			it := &p.items[i]
			t, err := destination(it)
			src := tensorReader{ctx, it.route, it.name()}
			load := it.runs.load(coreBuffer(t), src, it.route.file, int64(it.begin))
			load.Conversion, load.Stored = &it.conversion, it.runs.size()
			if !yield(load, inTensor(it.name(), err)) {
				return
			}
		}
	}
	if err := ops.Load(ctx, (*core.Stream)(s), loads, p.startProgress()); err != nil {
		return err
	}
	// Check the files again: if one changed during the load, the tensors hold a mix of old and new bytes.
	if err := cmp.Or(s.Sync(ctx), p.checkFiles()); err != nil {
		return err
	}
	if err := p.checkSources(ctx); err != nil {
		return err
	}
	if p.report != nil {
		p.report(m.describeReads(routes))
	}
	return nil
}

func (p *plan) startProgress() (add func(bytes int)) {
	if p.progress == nil {
		return nil
	}
	done := 0
	p.progress(done, p.size)
	return func(bytes int) {
		done += bytes
		p.progress(done, p.size)
	}
}

func coreBuffer(t gpumem.Tensor) core.Buffer { return core.Handle(t.Buffer()).Buffer() }
