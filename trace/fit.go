package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/bytesize"
)

// FitResult is what [Fit] found.
type FitResult struct {
	// Limit is a multiple of Step under which the trace finished, while a replay with one Step less ran out of memory.
	// No smaller limit is tried if it is a single Step, and it is 0 if the trace allocates nothing.
	Limit   int
	Step    int     // the allocator's PageSize, or 2 MiB
	Replays int     // how many the search took
	Result  *Result // of the replay under Limit
}

// Fit finds the smallest limit under which [Replay] finishes with config, whose Limit and Reserve are ignored. It
// bisects, so it assumes that a trace which fails under one limit fails under all smaller ones.
//
// If the trace does not fit the device at all, the error wraps [gpumem.ErrOutOfMemory].
func Fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*FitResult, error) {
	result, err := fit(ctx, dev, t, config)
	if err != nil {
		return nil, fmt.Errorf("trace: fit: %w", err)
	}
	return result, nil
}

// A search counts limits in steps.
type search struct {
	FitResult
	replay  func(limit int, config ReplayConfig) (*Result, error)
	fails   int // the greatest limit that is known to fail
	ceiling int // a limit past which the limit is not what stands in the way
}

func fit(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*FitResult, error) {
	p, err := newPlan(t)
	if err != nil {
		return nil, err
	}
	s := &search{FitResult: FitResult{Step: cmp.Or(config.Allocator.PageSize, 2*bytesize.MiB)}}
	s.replay = func(limit int, config ReplayConfig) (*Result, error) {
		s.Replays++
		config.Allocator.Limit = limit * s.Step
		return replay(ctx, dev, t, p, config)
	}
	config.Allocator.Reserve = 0
	quick := config
	quick.WarmPasses, quick.Watch = -1, nil
	if s.Result, err = s.replay(0, quick); err != nil {
		return nil, err
	}
	if p.peakLive == 0 {
		s.Result, err = s.replay(0, config)
		return &s.FitResult, err
	}
	s.ceiling = 2*s.Result.Stats.PeakReserved/s.Step + 1

	// No limit below the live bytes can do. Start a step lower still, so that the failure too is a real replay's.
	least := (p.peakLive + s.Step - 1) / s.Step
	s.fails = max(least-2, 0)
	if err := s.narrow(quick, max(least/256, 1)); err != nil {
		return nil, err
	}
	// Later passes start from a used pool, and may need more than the first.
	if err := s.narrow(config, 1); err != nil {
		return nil, err
	}
	return &s.FitResult, nil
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
			finishes, s.Limit, s.Result = limit, limit*s.Step, result
		case errors.Is(err, gpumem.ErrOutOfMemory) && (finishes > 0 || limit < s.ceiling):
			s.fails = limit
		default:
			return err
		}
	}
	return nil
}
