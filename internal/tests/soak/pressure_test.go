package soak

import (
	"context"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var pressureOps = []operation{
	{name: "pressure/wait", weight: 6, run: allocWait},
	{name: "pressure/wait-all", weight: 4, run: allocWaitAll},
	{name: "pressure/limit", weight: 2, run: squeeze},
	{name: "pressure/move-pages", weight: 1, run: movePages, require: feature(gpumem.FeatureVirtualMemory)},
	{name: "pressure/trim", weight: 3, run: trim},
	{name: "pressure/migrate", weight: 2, run: withOne(isManaged, migrate), require: feature(gpumem.FeatureManagedMemory)},
	{name: "pressure/sleep", weight: 1, run: sleepAndWake, require: feature(gpumem.FeatureVirtualMemory)},
}

// evictor frees what workers have posted and none has collected, whose work may still be queued.
func (w *world) evictor(from *source) func(gpumem.Shortfall) bool {
	return func(gpumem.Shortfall) bool {
		select {
		case p := <-from.mailbox:
			must.Get(0, p.ready.Close())
			must.Get(0, p.buf.Free())
			from.users.Add(-1)
			w.evictions.Add(1)
			return true
		default:
			return false
		}
	}
}

// awhile bounds a wait for memory, since workers that wait while they hold buffers can block each other.
func (w *worker) awhile() (context.Context, context.CancelFunc) {
	return context.WithTimeout(w.ctx, time.Duration(w.rng.IntN(100))*time.Millisecond)
}

func allocWait(w *worker) bool {
	ctx, cancel := w.awhile()
	defer cancel()
	from := pick(w, w.pressed)
	b, err := from.AllocWait(ctx, w.s, 1+w.rng.IntN(from.largest))
	if !w.ok(err, context.DeadlineExceeded) {
		return false
	}
	w.write(w.adopt(b, from).piece)
	return true
}

func allocWaitAll(w *worker) bool {
	ctx, cancel := w.awhile()
	defer cancel()
	sources := []*source{pick(w, w.pressed), pick(w, w.pressed), w.draw()}
	var needs []gpumem.Need
	for _, from := range sources {
		needs = append(needs, gpumem.Need{Allocator: from.Allocator, Size: min(w.size(from), w.large/2)}) // Together they fit under any limit.
	}
	buffers, err := gpumem.AllocWaitAll(ctx, w.s, needs...)
	if !w.ok(err, context.DeadlineExceeded, gpumem.ErrAsleep) {
		return false
	}
	for i, b := range buffers {
		w.write(w.adopt(b, sources[i]).piece)
	}
	return true
}

// squeeze lowers a limit for a moment, but never so far that a request could not fit by itself.
func squeeze(w *worker) bool {
	if !w.limitTurn.TryLock() {
		return false
	}
	defer w.limitTurn.Unlock()
	from := pick(w, w.pressed)
	set, usual := from.SetLimit, from.limit
	if w.chance(3) {
		set, usual = w.budget.SetLimit, w.budgetLimit()
	}
	w.ok(set(usual - w.rng.IntN(usual/3)))
	allocate(w)
	w.ok(set(usual))
	return true
}

// movePages fills a pool and frees every other page with work queued, so that a larger block fits only if they move.
func movePages(w *worker) bool {
	const page, pages = 2 * mib, 4
	from := w.newSource(gpumem.AllocatorConfig{Name: "fragmented", Limit: pages * page})
	w.leaving = append(w.leaving, from)
	var blocks [pages]*item
	for i := range blocks {
		if blocks[i] = w.allocWritten(from, page); blocks[i] == nil {
			return false
		}
	}
	for i := 0; i < pages; i += 2 {
		freeWithWorkQueued(w, blocks[i+1], blocks[i])
	}
	side := w.newStream()
	w.on(pick(w, []*gpumem.Stream{w.s, side}), func() { w.allocWritten(from, pages/2*page) })
	w.follow(w.s, w.mark(side))
	w.ok(side.Close())
	return from.Stats().PageMoves > 0
}

func trim(w *worker) bool {
	ctx, cancel := w.awhile()
	defer cancel()
	from := w.draw()
	w.note("  %s", from.name)
	_, err := from.Trim(ctx, w.rng.IntN(w.limit/4))
	return w.ok(err, context.DeadlineExceeded)
}

func isManaged(it *item) bool { return it.buf.Kind() == gpumem.Managed }

func migrate(w *worker, it *item) bool {
	return w.ok(it.buf.Prefetch(w.s, pick(w, []gpumem.Kind{gpumem.GPU, gpumem.Host})))
}

// sleepAndWake takes the memory from under every worker that has some of the sleeper's.
func sleepAndWake(w *worker) bool {
	if !w.sleepTurn.TryLock() {
		return false
	}
	defer w.sleepTurn.Unlock()
	ballast, err := w.lender.kinds[gpumem.GPU].Alloc(w.s, w.sleeper.limit)
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	dropBallast := sync.OnceFunc(func() { w.ok(ballast.Free()) })
	defer dropBallast()
	w.allocWritten(w.sleeper, w.size(w.sleeper))
	ctx, cancel := w.ctx, context.CancelFunc(func() {})
	if w.chance(4) {
		ctx, cancel = w.soon()
	}
	defer cancel()
	var opts []gpumem.SleepOption
	if w.chance(2) {
		opts = append(opts, gpumem.WithKeptCopy())
	}
	if !w.ok(w.sleeper.Sleep(ctx, opts...), gpumem.ErrBusy, context.DeadlineExceeded) {
		return false
	}
	stats := w.sleeper.Stats()
	w.expect(stats.Asleep && stats.Reserved == 0, "after Sleep: %v", stats)
	w.wake(dropBallast)
	return true
}

// wake makes room if it must, since the workers that have filled the budget or the device may be waiting for the
// sleeper. The ballast goes late, when few are left to take its place.
func (w *worker) wake(dropBallast func()) {
	ctx, cancel := w.awhile()
	defer cancel()
	if w.ok(w.sleeper.WakeWait(ctx), context.DeadlineExceeded) {
		return
	}
	defer func() { w.ok(w.budget.SetLimit(w.budgetLimit())) }()
	start := time.Now()
	w.ok(repeatWhile(gpumem.ErrOutOfMemory, func() error {
		if time.Since(start) > 3*time.Second {
			dropBallast()
		}
		w.ok(w.budget.SetLimit(0))
		return w.sleeper.Wake(w.ctx)
	}))
}
