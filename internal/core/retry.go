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
//  2. waits for pending memory, or that of allocators that are closing, if that could be enough,
//  3. asks the keeper of a shared budget,
//  4. lets the user evict something, and then
//  5. fails or, if it is blocking, waits for a free.
type retrier struct {
	request demands
	// try takes everything or nothing. With a *pool.Shortage, it says which allocator was short.
	try      func() (*Allocator, error)
	blocking bool

	allocatorQueues, budgetQueues waitQueues
	wake                          chan struct{}
	waited                        bool
	started                       time.Time
	deadline                      time.Time // for waits, unless blocking
	tries                         int       // since the last wait or eviction
	idleEvictions                 int       // evictions in a row that freed nothing
	emptySince                    time.Time
	probed                        time.Time

	want    Want    // at the keeper of a shared budget; may be nil
	wantOf  *Budget // that budget
	granted int     // before the last try
	answer  Answer  // after the last try
}

// retry repeats a try that has met a shortage. It waits at most MaxWait for streams, because their work may itself be
// waiting for the caller.
func (a *Allocator) retry(size int, try func() error) error {
	r := retrier{request: demands{{a, size}}, try: func() (*Allocator, error) { return a, try() }}
	return r.run(a.ctx)
}

func (r *retrier) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer func() { err = r.finish(err) }()
	for _, d := range r.request {
		defer context.AfterFunc(d.from.ctx, cancel)() //nolint:gocritic // Each lasts for the whole call.
	}
	if r.blocking {
		defer r.allocatorQueues.leave()
		defer r.budgetQueues.leave()
		if err := r.joinQueues(ctx); err != nil {
			return err
		}
	}
	r.wake = make(chan struct{}, 1)
	for _, dev := range r.request.devices() {
		defer dev.freed.Watch(r.wake)() //nolint:gocritic // Each lasts for the whole call.
	}
	defer r.closeWant()
	return r.loop(ctx)
}

func (r *retrier) joinQueues(ctx context.Context) (err error) {
	if err := r.request.refuseImpossible(); err != nil {
		return err
	}
	for _, d := range r.request {
		r.allocatorQueues.add(&d.from.queue)
		if budget := d.from.cfg.Budget; budget != nil {
			r.budgetQueues.add(&budget.queue)
		}
	}
	r.waited, err = r.allocatorQueues.enter(ctx)
	return err
}

func (r *retrier) loop(ctx context.Context) error {
	r.started, r.deadline = time.Now(), r.request[0].from.waitDeadline()
	for round := 0; ; round++ {
		queued, err := r.budgetQueues.enter(ctx)
		if r.waited = r.waited || queued; err != nil {
			return err
		}
		r.granted = r.request.granted()
		a, err := r.try()
		short, ok := errors.AsType[*pool.Shortage](err)
		if !ok {
			return err
		}
		size := r.request.of(a)
		if ctx.Err() != nil {
			return fmt.Errorf("%w while waiting; it was %v", ctx.Err(), a.outOfMemory(size, short)) //nolint:errorlint // Only the first is the cause.
		}
		switch r.decide(a, short) {
		case giveUp:
			return r.answer.explain(a.outOfMemory(size, short))
		case awaitWork:
			err = r.wait(ctx, round, a, short, short.Marks)
		case awaitFree:
			err = r.wait(ctx, round, a, short, nil)
		case tryAgain:
			continue
		}
		if err != nil {
			return err
		}
	}
}

// waitDeadline is short while an engine captures. Its streams take no fences until that ends, and the caller may be the one
// to end it.
func (a *Allocator) waitDeadline() time.Time {
	if a.dev.fences.EngineCapturing() {
		return time.Now().Add(a.BriefWait())
	}
	return time.Now().Add(a.cfg.MaxWait)
}

type step uint8

const (
	tryAgain step = iota
	awaitWork
	awaitFree
	giveUp
)

// decide chooses what follows a shortage in a.
func (r *retrier) decide(a *Allocator, short *pool.Shortage) step {
	r.tries++
	inTime := r.blocking || time.Now().Before(r.deadline)
	fits := a.couldFit(r.request, short)
	if fits && a.reclaim(r.request, short) && r.tries < maxTries {
		return tryAgain
	}
	switch r.answer = r.askKeeper(a, short); {
	case r.answer == Met && r.tries < maxTries:
		return tryAgain
	case fits && short.WorthWaiting() && inTime:
		r.emptySince = time.Time{}
		return awaitWork
	case (r.answer == Searching || r.answer == Met || fits && a.competitorIsClosing(short)) && inTime:
		return awaitFree
	case (fits || !r.blocking) && inTime && r.mayHaveRaced():
		return tryAgain
	case r.request.refuseImpossible() != nil, a.exceedsHostMemory(r.request.of(a), short), a.dev.latch.Err() != nil:
		return giveUp
	case r.evict(a, short):
		r.deadline, r.tries = a.waitDeadline(), 0
		return tryAgain
	case (r.answer == Stalled || r.answer == Unreachable) && inTime:
		return awaitFree
	case r.answer >= Deadlocked, !r.blocking || r.failsWhenEmpty(a, short):
		return giveUp
	}
	return awaitFree
}

// mayHaveRaced reports whether to try again at once: after the first try, and after one during which something was
// freed. A try does not see all of an allocator at one moment, so it can miss memory that changes hands meanwhile.
func (r *retrier) mayHaveRaced() bool {
	if r.tries >= maxTries {
		return false
	}
	select {
	case <-r.wake:
		return true
	default:
		return r.tries == 1
	}
}

// evict reports whether the user's function has asked for another try.
func (r *retrier) evict(a *Allocator, short *pool.Shortage) bool {
	evict := a.evict.Load()
	if evict == nil || r.idleEvictions >= maxIdleEvictions {
		return false
	}
	devices := r.request.devices()
	before := progress(devices)
	retry := (*evict)(r.request.of(a), a.toEvict(r.request.of(a), short))
	if r.idleEvictions++; progress(devices) != before {
		r.idleEvictions = 0
	}
	return retry
}

// failsWhenEmpty reports whether the request has kept failing while nothing else held memory. That happens when rounding
// takes it over a limit, which refuseImpossible cannot foresee.
func (r *retrier) failsWhenEmpty(a *Allocator, short *pool.Shortage) bool {
	inTheWay := func(other *Allocator) bool {
		return other.awakeInUse() > 0 || other.meter.Used() > 0 && r.request.of(other) == 0
	}
	if short.Refusal != nil || short.WorthWaiting() || inTheWay(a) ||
		!a.atOwnLimit(0, short) && slices.ContainsFunc(a.cfg.Budget.allocators(), inTheWay) {
		r.emptySince = time.Time{}
		return false
	}
	if r.emptySince.IsZero() {
		r.emptySince = time.Now()
	}
	return time.Since(r.emptySince) > emptyPatience
}

func (r *retrier) wait(ctx context.Context, round int, a *Allocator, short *pool.Shortage, marks []timeline.Mark) error {
	r.waited, r.tries, r.idleEvictions = true, 0, 0
	if a.atOwnLimit(r.request.of(a), short) {
		r.budgetQueues.leave() // It waits for its own limit, which must not hold up the budget's other allocators.
	}
	// With no work to wait for, nothing else would ask the driver, and a kernel's fault would go unnoticed.
	if len(marks) == 0 && time.Since(r.probed) >= pollInterval {
		if !r.probed.IsZero() && a.dev.Lost() != nil {
			return a.dev.latch.Err()
		}
		r.probed = time.Now()
	}
	if !r.blocking {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, r.deadline)
		defer cancel()
	}
	if err := awaitChange(ctx, round, marks, r.wake); ctx.Err() == nil {
		return err
	}
	return nil // The next try fails with figures that are up to date.
}

// awaitChange returns when another look at the memory is worth taking.
func awaitChange(ctx context.Context, round int, marks []timeline.Mark, wake <-chan struct{}) error {
	if round > 64 {
		time.Sleep(200 * time.Microsecond) // Every free on the device wakes this waiter, and a long wait must not spin.
	}
	bounded, cancel := context.WithTimeout(ctx, pollInterval)
	defer cancel()
	if err := timeline.AwaitAny(bounded, marks, wake); bounded.Err() == nil {
		return err
	}
	return ctx.Err()
}

// finish counts the outcome, and names a Close as the cause of a wait that it ended.
func (r *retrier) finish(err error) error {
	for _, d := range r.request {
		a := d.from
		if errors.Is(err, context.Canceled) && a.ctx.Err() != nil {
			err = a.errClosed()
		}
		a.mu.Lock()
		if r.waited {
			a.waits++
		}
		a.mu.Unlock()
		a.noteOutcome(d.size, err)
	}
	return err
}
