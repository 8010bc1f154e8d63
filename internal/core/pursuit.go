package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/pool"
	"github.com/gpumem/gpumem/internal/timeline"
)

const (
	// lookAgain bounds a wait for what sends no signal, such as another process freeing device memory.
	lookAgain = 50 * time.Millisecond
	// barrenFor is how long a request must fail with nothing in its way before a patient caller is told so.
	barrenFor = 250 * time.Millisecond
)

// claim is all that one request asks of one allocator, which the caller has entered.
type claim struct {
	from *Allocator
	size int
}

// pursuit gets memory that a first try did not. After each shortage it
//
//  1. takes idle memory back from other allocators,
//  2. waits for pending memory, if that could be enough,
//  3. lets the user evict something, and then
//  4. fails or, if it is patient, waits for a free.
type pursuit struct {
	claims []claim
	// try takes everything or nothing. With a *pool.Shortage, it says which allocator was short.
	try     func() (*Allocator, error)
	patient bool

	own, budgets turnstiles
	wake         chan struct{}
	waited       bool
	refusals     int // in a row, with no wait in between
	evictions    int // in a row, that freed nothing
	barrenSince  time.Time
}

// persist is for a caller that has tried once and cannot wait long: the work in the way may be waiting for it.
func (a *Allocator) persist(size int, try func() error) error {
	p := pursuit{claims: []claim{{a, size}}, try: func() (*Allocator, error) { return a, try() }}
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
	for _, dev := range p.devices() {
		defer dev.freed.Watch(p.wake)() //nolint:gocritic // Likewise.
	}
	return p.loop(ctx)
}

func (p *pursuit) queueUp(ctx context.Context) (err error) {
	if err := p.refuseHopeless(); err != nil {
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

// devices is those on which a free may help.
func (p *pursuit) devices() (devices []*Device) {
	for _, c := range p.claims {
		for _, a := range append(c.from.cfg.Budget.allocators(), c.from) {
			if !slices.Contains(devices, a.dev) {
				devices = append(devices, a.dev)
			}
		}
	}
	return devices
}

func (p *pursuit) loop(ctx context.Context) error {
	deadline := time.Now().Add(p.claims[0].from.cfg.MaxWait)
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
		c := p.claims[slices.IndexFunc(p.claims, func(c claim) bool { return c.from == a })]
		if ctx.Err() != nil {
			return fmt.Errorf("%w while waiting; it was %v", ctx.Err(), a.outOfMemory(c.size, short)) //nolint:errorlint // Only the first is the cause.
		}
		again, err := p.decide(c, short, &deadline)
		if err == nil && !again {
			err = p.wait(ctx, round, c, short.Marks, deadline)
		}
		if err != nil {
			return err
		}
	}
}

// decide chooses between trying again at once, waiting and failing.
func (p *pursuit) decide(c claim, short *pool.Shortage, deadline *time.Time) (again bool, err error) {
	a := c.from
	inTime := p.patient || time.Now().Before(*deadline)
	fits := a.couldFit(c.size, short)
	if fits && a.reclaim(short) && (inTime || p.refusals == 0) {
		p.refusals = 1
		return true, nil
	}
	if fits && short.Hopeful() && inTime {
		p.barrenSince = time.Time{}
		return false, nil
	}
	if p.refusals++; !p.patient && inTime && !p.believeRefusal() {
		return true, nil
	}
	if err := p.refuseHopeless(); err != nil {
		return false, err
	}
	if p.evict(c, short) {
		*deadline, p.refusals = time.Now().Add(a.cfg.MaxWait), 0
		return true, nil
	}
	if !p.patient || p.barren(a, short) {
		return false, a.outOfMemory(c.size, short)
	}
	short.Marks = nil // Only a free can help.
	return false, nil
}

// believeRefusal doubts the first few. A try does not see all of an allocator at one moment, so it can miss memory
// that changes hands meanwhile.
func (p *pursuit) believeRefusal() bool {
	if p.woken() {
		return p.refusals >= 16 // On a busy device something is always being freed.
	}
	return p.refusals >= 2
}

func (p *pursuit) woken() bool {
	select {
	case <-p.wake:
		return true
	default:
		return false
	}
}

func (p *pursuit) refuseHopeless() error {
	for _, c := range p.claims {
		if refusal, never := c.from.neverFits(c.size, p.claims); never {
			return c.from.outOfMemory(c.size, &pool.Shortage{Refusal: refusal})
		}
	}
	return nil
}

// evict reports whether the user's function has asked for another try. One that keeps asking without making room
// is no longer believed.
func (p *pursuit) evict(c claim, short *pool.Shortage) bool {
	const mostInVain = 3
	evict := c.from.evict.Load()
	if evict == nil || p.evictions >= mostInVain {
		return false
	}
	before := c.from.dev.progress()
	retry := (*evict)(c.size, short.Lack)
	if p.evictions++; c.from.dev.progress() != before {
		p.evictions = 0
	}
	return retry
}

// barren catches the requests that rounding keeps from ever fitting, which neverFits cannot foresee.
func (p *pursuit) barren(a *Allocator, short *pool.Shortage) bool {
	budget := a.cfg.Budget
	if short.Refusal != nil || short.Hopeful() || a.awakeInUse() > 0 || budget != nil && budget.meter.Used() > a.meter.Used() {
		p.barrenSince = time.Time{}
		return false
	}
	if p.barrenSince.IsZero() {
		p.barrenSince = time.Now()
	}
	return time.Since(p.barrenSince) > barrenFor
}

func (p *pursuit) wait(ctx context.Context, round int, c claim, marks []timeline.Mark, deadline time.Time) error {
	p.waited, p.refusals, p.evictions = true, 0, 0
	if limit := c.from.meter.Limit(); limit > 0 && c.from.awakeInUse()+c.from.footprint(c.size) > limit {
		p.budgets.leave() // Its own limit is in the way, which is no reason for other allocators to wait.
	}
	if !p.patient {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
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
