package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Fit finds the smallest limit under which [Replay] finishes with config, whose Limit and Reserve are ignored. It
// returns the result of that replay, so the answer is its Stats.Limit, which is 0 if the trace allocates nothing.
//
// The limits tried are the multiples of config's PageSize, or of 2 MiB. Unless the answer is the first of them, a
// replay under the one before it ran out of memory. Fit bisects, so it assumes that all smaller ones would too.
//
// If the trace has any [Trace.Refusals], the recorded program needed more than the answer; set GrantRefusals to find how much.
//
// If the trace does not fit the device at all, the error wraps [gpumem.ErrOutOfMemory].
func Fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*Result, error) {
	result, err := fit(ctx, dev, t, config)
	if err != nil {
		return nil, fmt.Errorf("trace: fit: %w", err)
	}
	return result, nil
}

// A search looks for the smallest limit that fits. Its limits are counted in pages, not bytes.
type search struct {
	best    *Result // under the least limit that is known to fit
	replay  func(limit int, config ReplayConfig) (*Result, error)
	failing int // the greatest limit that is known to fail
	ceiling int // running out of memory at this limit or above means that the device itself is too small
}

func fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*Result, error) {
	p, err := planFor(t, config)
	if err != nil {
		return nil, err
	}
	s, step := new(search), cmp.Or(config.Allocator.PageSize, bytesize.GPUPage)
	s.replay = func(limit int, config ReplayConfig) (*Result, error) {
		config.Allocator.Limit = limit * step
		return replay(ctx, dev, t, p, config)
	}
	config.Allocator.Reserve = 0
	quick := config
	quick.WarmPasses, quick.Watch = -1, nil
	if s.best, err = s.replay(0, quick); err != nil {
		return nil, err
	}
	if p.peakLive == 0 {
		return s.replay(0, config)
	}
	s.ceiling = 2*s.best.Stats.PeakReserved/step + 1

	// No limit below the live bytes can fit. Start one step lower still, so that a real replay shows the failure.
	least := (p.peakLive + step - 1) / step
	s.failing = max(least-2, 0)
	if err := s.bisect(quick, max(least/256, 1)); err != nil {
		return nil, err
	}
	// Later passes start from a used pool, and may need more than the first.
	if err := s.bisect(config, 1); err != nil {
		return nil, err
	}
	return s.best, nil
}

// bisect raises the limit in doubling strides until a replay finishes, then halves the gap until that limit is next to
// one that fails.
func (s *search) bisect(config ReplayConfig, stride int) error {
	for passing := 0; passing != s.failing+1; {
		limit := (s.failing + passing) / 2
		if passing == 0 {
			limit, stride = s.failing+stride, 2*stride
		}
		switch result, err := s.replay(limit, config); {
		case err == nil:
			passing, s.best = limit, result
		case errors.Is(err, gpumem.ErrOutOfMemory) && (passing > 0 || limit < s.ceiling):
			s.failing = limit
		default:
			return err
		}
	}
	return nil
}
