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
// If the trace does not fit the device at all, the error wraps [gpumem.ErrOutOfMemory].
func Fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*Result, error) {
	result, err := fit(ctx, dev, t, config)
	if err != nil {
		return nil, fmt.Errorf("trace: fit: %w", err)
	}
	return result, nil
}

// A search counts limits in steps.
type search struct {
	best    *Result // under the least limit that is known to do
	replay  func(limit int, config ReplayConfig) (*Result, error)
	fails   int // the greatest limit that is known to fail
	ceiling int // a limit past which the limit is not what stands in the way
}

func fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*Result, error) {
	p, err := newPlan(t)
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

	// No limit below the live bytes can do. Start a step lower still, so that the failure too is a real replay's.
	least := (p.peakLive + step - 1) / step
	s.fails = max(least-2, 0)
	if err := s.narrow(quick, max(least/256, 1)); err != nil {
		return nil, err
	}
	// Later passes start from a used pool, and may need more than the first.
	if err := s.narrow(config, 1); err != nil {
		return nil, err
	}
	return s.best, nil
}

// narrow climbs in growing strides until a replay finishes, then bisects until that limit is next to one that fails.
func (s *search) narrow(config ReplayConfig, stride int) error {
	for finishes := 0; finishes != s.fails+1; {
		limit := (s.fails + finishes) / 2
		if finishes == 0 {
			limit, stride = s.fails+stride, 2*stride
		}
		switch result, err := s.replay(limit, config); {
		case err == nil:
			finishes, s.best = limit, result
		case errors.Is(err, gpumem.ErrOutOfMemory) && (finishes > 0 || limit < s.ceiling):
			s.fails = limit
		default:
			return err
		}
	}
	return nil
}
