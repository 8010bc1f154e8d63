package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
)

// stepsPerBatch is how many steps are unpacked at once, outside the time of a pass, after a check for cancellation.
const stepsPerBatch = 1024

// A player makes passes over a plan.
type player struct {
	plan      *plan
	trace     *Trace
	allocator *gpumem.Allocator
	streams   []*gpumem.Stream
	blocks    []gpumem.Buffer // by slot; an empty slot holds a stale or zero handle
	verifier  *verifier       // nil without ReplayConfig.Verify
	watch     func(event int, allocator *gpumem.Allocator)
}

func (p *player) open(dev *gpumem.Device, config ReplayConfig) (err error) {
	count := p.plan.streams
	if config.MaxStreams > 0 {
		count = min(count, config.MaxStreams)
	}
	for range count {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		p.streams = append(p.streams, s)
	}
	if config.Verify {
		if p.verifier, err = newVerifier(dev, p.trace, p.blocks, p.streams); err != nil {
			return err
		}
	}
	config.Allocator.Name = cmp.Or(config.Allocator.Name, "replay")
	p.allocator, err = dev.NewAllocator(config.Allocator)
	return err
}

// close releases whatever open and the passes took, even if they failed half-way.
func (p *player) close() error {
	var errs []error
	for _, block := range p.blocks {
		if err := block.Free(); !errors.Is(err, gpumem.ErrFreed) {
			errs = append(errs, err)
		}
	}
	if p.verifier != nil {
		errs = append(errs, p.verifier.close())
	}
	if p.allocator != nil {
		errs = append(errs, p.allocator.Close())
	}
	for _, s := range p.streams {
		errs = append(errs, s.Close())
	}
	return cmp.Or(errs...) // after a lost device they all say the same
}

// pass runs every step, and leaves the allocator empty and the streams idle.
func (p *player) pass(ctx context.Context) (time.Duration, error) {
	var took time.Duration
	steps := make([]step, 0, stepsPerBatch)
	for first, count := 0, p.plan.steps.Len(); first < count; first += stepsPerBatch {
		err := ctx.Err()
		if err != nil {
			return 0, err
		}
		steps = p.plan.unpack(steps[:0], p.trace, first, min(first+stepsPerBatch, count))
		p.dealStreams(steps)
		start := time.Now()
		if p.verifier != nil || p.watch != nil {
			err = p.playStepwise(ctx, steps)
		} else {
			err = p.play(steps)
		}
		if err != nil {
			return 0, p.explain(err)
		}
		took += time.Since(start)
	}
	return took, p.drain(ctx)
}

// dealStreams shares the replay's streams among the trace's, if those are more.
func (p *player) dealStreams(steps []step) {
	if len(p.streams) < p.plan.streams {
		for i := range steps {
			steps[i].stream %= uint32(len(p.streams))
		}
	}
}

// explain adds what a caller could otherwise learn only from a Result.
func (p *player) explain(err error) error {
	if errors.Is(err, gpumem.ErrOutOfMemory) && len(p.streams) < p.plan.streams {
		return fmt.Errorf("with the trace's %d streams sharing %d: %w", p.plan.streams, len(p.streams), err)
	}
	return err
}

// play is the timed loop.
func (p *player) play(steps []step) error {
	allocator, streams, blocks := p.allocator, p.streams, p.blocks
	for _, step := range steps {
		var err error
		switch block := &blocks[step.slot]; step.size {
		case freeOnOwnStream:
			err = block.Free()
		case freeOnOtherStream:
			if _, err = block.Ptr(streams[step.stream]); err == nil {
				err = block.Free()
			}
		default:
			*block, err = allocator.Alloc(streams[step.stream], step.size)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", p.trace.place(step.event), err)
		}
	}
	return nil
}

// playStepwise is play with the verifier's checks and the Watch callback around each step.
func (p *player) playStepwise(ctx context.Context, steps []step) error {
	for i, step := range steps {
		allocates := step.size > 0
		if !allocates && p.verifier != nil {
			if err := p.verifier.check(ctx, step.slot); err != nil {
				return err
			}
		}
		if err := p.play(steps[i : i+1]); err != nil {
			return err
		}
		if allocates && p.verifier != nil {
			if err := p.verifier.stamp(ctx, step); err != nil {
				return err
			}
		}
		if p.watch != nil {
			p.watch(step.event, p.allocator)
		}
	}
	return nil
}

func (p *player) drain(ctx context.Context) error {
	if p.verifier != nil {
		if err := p.verifier.finish(ctx, p.plan.leftovers); err != nil {
			return err
		}
	}
	for _, slot := range p.plan.leftovers {
		if err := p.blocks[slot].Free(); err != nil {
			return err
		}
	}
	for _, s := range p.streams {
		if err := s.Sync(ctx); err != nil {
			return err
		}
	}
	return nil
}
