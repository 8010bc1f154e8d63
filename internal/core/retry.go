package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const (
	// pollInterval bounds a wait for what sends no signal, such as another process freeing device memory.
	pollInterval = 50 * time.Millisecond
	// emptyPatience is how long a request must fail with nothing in its way before a blocking call gives up.
	emptyPatience = 250 * time.Millisecond
	// maxTries bounds the tries with no wait between them, since a busy device always gives a reason for another.
	maxTries = 16
	// maxIdleEvictions is how often an evictor is believed when it frees nothing.
	maxIdleEvictions = 3
)

// retrier gets memory that a first try did not. After each shortage it
//
//  1. takes idle memory back from other allocators,
//  2. waits for pending memory, if that could be enough,
//  3. lets the user evict something, and then
//  4. fails or, if it is blocking, waits for a free.
type retrier struct {
	request demands
	// try takes everything or nothing. With a *pool.Shortage, it says which allocator was short.
	try      func() (*Allocator, error)
	blocking bool

	allocatorQueues, budgetQueues waitQueues
	wake                          chan struct{}
	waited                        bool
	deadline                      time.Time // for waits, unless blocking
	tries                         int       // since the last wait or eviction
	idleEvictions                 int       // evictions in a row that freed nothing
	emptySince                    time.Time
	probed                        time.Time
}

// retry repeats a try that has met a shortage. It waits at most MaxWait for streams, because their work may itself be
// waiting for the caller.
func (a *Allocator) retry(size int, try func() error) error {
	p := retrier{request: demands{{a, size}}, try: func() (*Allocator, error) { return a, try() }}
	return p.run(a.ctx)
}

func (p *retrier) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer func() { err = p.finish(err) }()
	for _, c := range p.request {
		defer context.AfterFunc(c.from.ctx, cancel)() //nolint:gocritic // Each lasts for the whole call.
	}
	if p.blocking {
		defer p.allocatorQueues.leave()
		defer p.budgetQueues.leave()
		if err := p.joinQueues(ctx); err != nil {
			return err
		}
	}
	p.wake = make(chan struct{}, 1)
	for _, dev := range p.request.devices() {
		defer dev.freed.Watch(p.wake)() //nolint:gocritic // Each lasts for the whole call.
	}
	return p.loop(ctx)
}

func (p *retrier) joinQueues(ctx context.Context) (err error) {
	if err := p.request.refuseImpossible(); err != nil {
		return err
	}
	for _, c := range p.request {
		p.allocatorQueues.add(&c.from.queue)
		if budget := c.from.cfg.Budget; budget != nil {
			p.budgetQueues.add(&budget.queue)
		}
	}
	p.waited, err = p.allocatorQueues.enter(ctx)
	return err
}

func (p *retrier) loop(ctx context.Context) error {
	p.deadline = time.Now().Add(p.request[0].from.cfg.MaxWait)
	for round := 0; ; round++ {
		queued, err := p.budgetQueues.enter(ctx)
		if p.waited = p.waited || queued; err != nil {
			return err
		}
		a, err := p.try()
		short, ok := errors.AsType[*pool.Shortage](err)
		if !ok {
			return err
		}
		size := p.request.of(a)
		if ctx.Err() != nil {
			return fmt.Errorf("%w while waiting; it was %v", ctx.Err(), a.outOfMemory(size, short)) //nolint:errorlint // Only the first is the cause.
		}
		switch p.decide(a, short) {
		case giveUp:
			return a.outOfMemory(size, short)
		case awaitWork:
			err = p.wait(ctx, round, a, short, short.Marks)
		case awaitFree:
			err = p.wait(ctx, round, a, short, nil)
		case tryAgain:
			continue
		}
		if err != nil {
			return err
		}
	}
}

type step uint8

const (
	tryAgain step = iota
	awaitWork
	awaitFree
	giveUp
)

// decide chooses what follows a shortage in a.
func (p *retrier) decide(a *Allocator, short *pool.Shortage) step {
	p.tries++
	inTime := p.blocking || time.Now().Before(p.deadline)
	fits := a.couldFit(p.request, short)
	switch {
	case fits && a.reclaim(p.request, short) && p.tries < maxTries:
		return tryAgain
	case fits && short.WorthWaiting() && inTime:
		p.emptySince = time.Time{}
		return awaitWork
	case (fits || !p.blocking) && inTime && p.mayHaveRaced():
		return tryAgain
	case p.request.refuseImpossible() != nil, a.exceedsHostMemory(p.request.of(a), short), a.dev.latch.Err() != nil:
		return giveUp
	case p.evict(a, short):
		p.deadline, p.tries = time.Now().Add(a.cfg.MaxWait), 0
		return tryAgain
	case !p.blocking || p.failsWhenEmpty(a, short):
		return giveUp
	}
	return awaitFree
}

// mayHaveRaced reports whether to try again at once: after the first try, and after one during which something was
// freed. A try does not see all of an allocator at one moment, so it can miss memory that changes hands meanwhile.
func (p *retrier) mayHaveRaced() bool {
	if p.tries >= maxTries {
		return false
	}
	select {
	case <-p.wake:
		return true
	default:
		return p.tries == 1
	}
}

// evict reports whether the user's function has asked for another try.
func (p *retrier) evict(a *Allocator, short *pool.Shortage) bool {
	evict := a.evict.Load()
	if evict == nil || p.idleEvictions >= maxIdleEvictions {
		return false
	}
	devices := p.request.devices()
	before := progress(devices)
	retry := (*evict)(p.request.of(a), short.Lack)
	if p.idleEvictions++; progress(devices) != before {
		p.idleEvictions = 0
	}
	return retry
}

// failsWhenEmpty reports whether the request has kept failing while nothing else held memory. That happens when rounding
// takes it over a limit, which refuseImpossible cannot foresee.
func (p *retrier) failsWhenEmpty(a *Allocator, short *pool.Shortage) bool {
	inTheWay := func(other *Allocator) bool {
		return other.awakeInUse() > 0 || other.meter.Used() > 0 && p.request.of(other) == 0
	}
	if short.Refusal != nil || short.WorthWaiting() || inTheWay(a) ||
		!a.atOwnLimit(0, short) && slices.ContainsFunc(a.cfg.Budget.allocators(), inTheWay) {
		p.emptySince = time.Time{}
		return false
	}
	if p.emptySince.IsZero() {
		p.emptySince = time.Now()
	}
	return time.Since(p.emptySince) > emptyPatience
}

func (p *retrier) wait(ctx context.Context, round int, a *Allocator, short *pool.Shortage, marks []timeline.Mark) error {
	p.waited, p.tries, p.idleEvictions = true, 0, 0
	if a.atOwnLimit(p.request.of(a), short) {
		p.budgetQueues.leave() // It waits for its own limit, which must not hold up the budget's other allocators.
	}
	// With no work to wait for, nothing else would ask the driver, and a kernel's fault would go unnoticed.
	if len(marks) == 0 && time.Since(p.probed) >= pollInterval {
		if !p.probed.IsZero() && a.dev.Lost() != nil {
			return a.dev.latch.Err()
		}
		p.probed = time.Now()
	}
	if !p.blocking {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, p.deadline)
		defer cancel()
	}
	if err := awaitChange(ctx, round, marks, p.wake); ctx.Err() == nil {
		return err
	}
	return nil // The next try fails with figures that are up to date.
}

// awaitChange returns when another look at the memory is worth taking.
func awaitChange(ctx context.Context, round int, marks []timeline.Mark, wake <-chan struct{}) error {
	if round > 64 {
		time.Sleep(200 * time.Microsecond) // Every free on the device wakes a waiter, which must not take a processor.
	}
	bounded, cancel := context.WithTimeout(ctx, pollInterval)
	defer cancel()
	if err := timeline.AwaitAny(bounded, marks, wake); bounded.Err() == nil {
		return err
	}
	return ctx.Err()
}

// finish counts the outcome, and names a Close as the cause of a wait that it ended.
func (p *retrier) finish(err error) error {
	for _, c := range p.request {
		a := c.from
		if errors.Is(err, context.Canceled) && a.ctx.Err() != nil {
			err = a.errClosed()
		}
		a.mu.Lock()
		if p.waited {
			a.waits++
		}
		a.mu.Unlock()
		a.noteOutcome(c.size, err)
	}
	return err
}
