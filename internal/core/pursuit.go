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
	// lookAgain bounds a wait for what sends no signal, such as another process freeing device memory.
	lookAgain = 50 * time.Millisecond
	// barrenFor is how long a request must fail with nothing in its way before a patient caller is told so.
	barrenFor = 250 * time.Millisecond
	// mostTries bounds the tries with no wait between them, since a busy device always gives a reason for another.
	mostTries = 16
	// mostInVain is how often an evictor is believed when it frees nothing.
	mostInVain = 3
)

// pursuit gets memory that a first try did not. After each shortage it
//
//  1. takes idle memory back from other allocators,
//  2. waits for pending memory, if that could be enough,
//  3. lets the user evict something, and then
//  4. fails or, if it is patient, waits for a free.
type pursuit struct {
	claims claims
	// try takes everything or nothing. With a *pool.Shortage, it says which allocator was short.
	try     func() (*Allocator, error)
	patient bool

	own, budgets turnstiles
	wake         chan struct{}
	waited       bool
	deadline     time.Time // of one that is not patient
	tries        int       // since the last wait or eviction
	inVain       int       // evictions in a row that freed nothing
	barrenSince  time.Time
	probed       time.Time
}

// persist is for a caller that has tried once and cannot wait long: the work in the way may be waiting for it.
func (a *Allocator) persist(size int, try func() error) error {
	p := pursuit{claims: claims{{a, size}}, try: func() (*Allocator, error) { return a, try() }}
	return p.run(a.life)
}

func (p *pursuit) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer func() { err = p.finish(err) }()
	for _, c := range p.claims {
		defer context.AfterFunc(c.from.life, cancel)() //nolint:gocritic // Each lasts for the whole call.
	}
	if p.patient {
		defer p.own.leave()
		defer p.budgets.leave()
		if err := p.queueUp(ctx); err != nil {
			return err
		}
	}
	p.wake = make(chan struct{}, 1)
	for _, dev := range p.claims.devices() {
		defer dev.freed.Watch(p.wake)() //nolint:gocritic // Likewise.
	}
	return p.loop(ctx)
}

func (p *pursuit) queueUp(ctx context.Context) (err error) {
	if err := p.claims.refuseHopeless(); err != nil {
		return err
	}
	for _, c := range p.claims {
		p.own.add(&c.from.queue)
		if budget := c.from.cfg.Budget; budget != nil {
			p.budgets.add(&budget.queue)
		}
	}
	p.waited, err = p.own.enter(ctx)
	return err
}

func (p *pursuit) loop(ctx context.Context) error {
	p.deadline = time.Now().Add(p.claims[0].from.cfg.MaxWait)
	for round := 0; ; round++ {
		queued, err := p.budgets.enter(ctx)
		if p.waited = p.waited || queued; err != nil {
			return err
		}
		a, err := p.try()
		short, ok := errors.AsType[*pool.Shortage](err)
		if !ok {
			return err
		}
		size := p.claims.of(a)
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
func (p *pursuit) decide(a *Allocator, short *pool.Shortage) step {
	p.tries++
	inTime := p.patient || time.Now().Before(p.deadline)
	fits := a.couldFit(p.claims, short)
	switch {
	case fits && a.reclaim(p.claims, short) && p.tries < mostTries:
		return tryAgain
	case fits && short.Hopeful() && inTime:
		p.barrenSince = time.Time{}
		return awaitWork
	case (fits || !p.patient) && inTime && p.doubt():
		return tryAgain
	case p.claims.refuseHopeless() != nil, a.beyondTheMachine(p.claims.of(a), short), a.dev.latch.Err() != nil:
		return giveUp
	case p.evict(a, short):
		p.deadline, p.tries = time.Now().Add(a.cfg.MaxWait), 0
		return tryAgain
	case !p.patient || p.barren(a, short):
		return giveUp
	}
	return awaitFree
}

// doubt is for the first refusal, and for one that raced with a free. A try does not see all of an allocator at one
// moment, so it can miss memory that changes hands meanwhile.
func (p *pursuit) doubt() bool {
	if p.tries >= mostTries {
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
func (p *pursuit) evict(a *Allocator, short *pool.Shortage) bool {
	evict := a.evict.Load()
	if evict == nil || p.inVain >= mostInVain {
		return false
	}
	devices := p.claims.devices()
	before := progress(devices)
	retry := (*evict)(p.claims.of(a), short.Lack)
	if p.inVain++; progress(devices) != before {
		p.inVain = 0
	}
	return retry
}

// barren catches the requests that rounding keeps from ever fitting, which refuseHopeless cannot foresee.
func (p *pursuit) barren(a *Allocator, short *pool.Shortage) bool {
	inTheWay := func(other *Allocator) bool {
		return other.awakeInUse() > 0 || other.meter.Used() > 0 && p.claims.of(other) == 0
	}
	if short.Refusal != nil || short.Hopeful() || inTheWay(a) ||
		!a.atOwnLimit(0, short) && slices.ContainsFunc(a.cfg.Budget.allocators(), inTheWay) {
		p.barrenSince = time.Time{}
		return false
	}
	if p.barrenSince.IsZero() {
		p.barrenSince = time.Now()
	}
	return time.Since(p.barrenSince) > barrenFor
}

func (p *pursuit) wait(ctx context.Context, round int, a *Allocator, short *pool.Shortage, marks []timeline.Mark) error {
	p.waited, p.tries, p.inVain = true, 0, 0
	if a.atOwnLimit(p.claims.of(a), short) {
		p.budgets.leave() // That is no reason for other allocators to wait.
	}
	// With no work to wait for, nothing else would ask the driver, and a kernel's fault would go unnoticed.
	if len(marks) == 0 && time.Since(p.probed) >= lookAgain {
		if !p.probed.IsZero() && a.dev.Lost() != nil {
			return a.dev.latch.Err()
		}
		p.probed = time.Now()
	}
	if !p.patient {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, p.deadline)
		defer cancel()
	}
	if err := awaitChange(ctx, round, marks, p.wake); ctx.Err() == nil {
		return err
	}
	return nil // One more try describes the shortage.
}

// awaitChange returns when another look at the memory is worth taking.
func awaitChange(ctx context.Context, round int, marks []timeline.Mark, wake <-chan struct{}) error {
	if round > 64 {
		time.Sleep(200 * time.Microsecond) // Every free on the device wakes a waiter, which must not take a processor.
	}
	bounded, cancel := context.WithTimeout(ctx, lookAgain)
	defer cancel()
	if err := timeline.AwaitAny(bounded, marks, wake); bounded.Err() == nil {
		return err
	}
	return ctx.Err()
}

// finish counts the outcome, and names a Close as the cause of a wait that it ended.
func (p *pursuit) finish(err error) error {
	for _, c := range p.claims {
		a := c.from
		if errors.Is(err, context.Canceled) && a.life.Err() != nil {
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
