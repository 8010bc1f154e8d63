package safetensors

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

func (p *plan) checkFit(a *gpumem.Allocator) error {
	need := 0
	for i := range p.items {
		need += pool.Round(p.items[i].loadedSize())
	}
	err := (*core.Allocator)(a).CheckFit(need)
	if errors.Is(err, gpumem.ErrOutOfMemory) {
		return fmt.Errorf("its tensors need %s from %v: %w", bytesize.Format(need), (*core.Allocator)(a), err)
	}
	return err
}

// checkDestinations checks that dst has a writable tensor of the right type and shape for each item, and that no two
// overlap. It sets each item's conversion to suit its destination.
func (p *plan) checkDestinations(s *core.Stream, dst map[string]gpumem.Tensor) error {
	if err := s.Check(); err != nil {
		return err
	}
	type span struct {
		name       string
		begin, end uintptr
	}
	var spans []span
	for i := range p.items {
		it := &p.items[i]
		t, found := dst[it.name()]
		if !found {
			return fmt.Errorf("tensor %s has no destination", quote(it.name()))
		}
		if err := checkUsable(s, t, core.Write); err != nil {
			return fmt.Errorf("the destination of %s: %w", quote(it.name()), err)
		}
		given := it.conversion.To
		if err := cmp.Or(p.matchType(it, t.DType()), p.matchShape(it, t.Shape())); err != nil {
			return fmt.Errorf("%s gives %v %v, and its destination is %v %v; %w", quote(it.name()), given, it.dims, t.DType(), t.Shape(), err)
		}
		if addr, err := coreBuffer(t).Addr(); err == nil && t.Len() > 0 {
			spans = append(spans, span{it.name(), addr, addr + uintptr(t.Buffer().Len())})
		}
	}
	slices.SortStableFunc(spans, func(a, b span) int { return cmp.Compare(a.begin, b.begin) })
	for i := 1; i < len(spans); i++ {
		if a, b := spans[i-1], spans[i]; b.begin < a.end {
			return fmt.Errorf("the destinations of %s and %s overlap; if they are tied weights, leave one out", quote(a.name), quote(b.name))
		}
	}
	return nil
}

// checkUsable refuses a tensor that is zero, freed, of another device, or read-only where it is to be written.
func checkUsable(s *core.Stream, t gpumem.Tensor, access core.Access) error {
	ref, err := coreBuffer(t).Acquire(s, access)
	if err == nil {
		ref.Release()
	}
	return err
}
