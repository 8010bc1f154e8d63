package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
)

// stepsPerContextCheck keeps the check for cancellation from showing in the time of a pass.
const stepsPerContextCheck = 1024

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
	for range p.plan.streams {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		p.streams = append(p.streams, s)
	}
	if config.Verify {
		if p.verifier, err = newVerifier(dev, p.trace, p.plan.slots); err != nil {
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
	start := time.Now()
	for first := 0; first < len(p.plan.steps); first += stepsPerContextCheck {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		play, end := p.play, min(first+stepsPerContextCheck, len(p.plan.steps))
		if p.verifier != nil || p.watch != nil {
			play = func(first, end int) error { return p.playStepwise(ctx, first, end) }
		}
		if err := play(first, end); err != nil {
			return 0, err
		}
	}
	took := time.Since(start)
	return took, p.drain(ctx)
}

// play is the timed loop.
func (p *player) play(first, end int) error {
	allocator, streams, blocks := p.allocator, p.streams, p.blocks
	for i, step := range p.plan.steps[first:end] {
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
			return fmt.Errorf("%s: %w", p.trace.place(p.plan.sources[first+i]), err)
		}
	}
	return nil
}

// playStepwise is play with the verifier's checks and the Watch callback around each step.
func (p *player) playStepwise(ctx context.Context, first, end int) error {
	for i := first; i < end; i++ {
		step := p.plan.steps[i]
		allocates := step.size > 0
		if !allocates && p.verifier != nil {
			if err := p.verifier.check(ctx, step.slot); err != nil {
				return err
			}
		}
		if err := p.play(i, i+1); err != nil {
			return err
		}
		if allocates && p.verifier != nil {
			block := stampedBlock{buffer: p.blocks[step.slot], stream: p.streams[step.stream], event: p.plan.sources[i]}
			if err := p.verifier.stamp(ctx, step.slot, block); err != nil {
				return err
			}
		}
		if p.watch != nil {
			p.watch(p.plan.sources[i], p.allocator)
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
