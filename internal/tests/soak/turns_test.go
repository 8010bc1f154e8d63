package soak

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/share"
)

var turnOps = []operation{
	{name: "turns/work", weight: 3, run: asTenant((*worker).takeTurn), require: canTakeTurns},
	{name: "turns/wake", weight: 2, run: asTenant((*worker).wakeTenant), require: canTakeTurns},
	{name: "turns/overlap", weight: 2, run: readInATurn, require: canTakeTurns},
	{name: "turns/rejoin", weight: 1, run: asTenant((*worker).rejoin), require: canTakeTurns},
}

const (
	tenantCount = 3
	// turnPatience is below the time after which the keeper takes a wait for a deadlock.
	turnPatience = 2 * time.Second
)

// tenancy is a budget that has room for all its tenants but one. A member that takes no turns competes with them, as a
// source for any worker.
type tenancy struct {
	keeper       *share.Server
	keeperSocket string
	bystander    *share.Member
	tenants      [tenantCount]tenant
	inTurn       atomic.Int64 // tenants
}

// tenant is a member with weights that are declared unchanged, and a graph that copies some of them into its state.
type tenant struct {
	mu sync.RWMutex // held by the worker that acts for it, or by those that only read
	membership
}

type membership struct {
	*share.Member
	weightPool, statePool *gpumem.Allocator
	weights, state        piece
	graph                 *gpumem.Graph // nil until the rest is there
	replayed              func()        // the graph's effect on the model
	last                  *gpumem.Event // after the work of its last turn
}

func canTakeTurns(w *world) error {
	return errors.Join(w.dev.Require(gpumem.FeatureSharing), w.dev.Require(gpumem.FeatureVirtualMemory))
}

// tenantPart is a tenant's weights, its state, or its graph's temporary. Each takes pages of its own.
func (w *world) tenantPart() int { return (w.large/3/(2*mib) + 1) * 2 * mib }

func (w *world) sharedLimit() int { return (3*tenantCount - 2) * w.tenantPart() }

func (w *worker) openTenancy() {
	if canTakeTurns(w.world) != nil || !slices.ContainsFunc(turnOps, func(op operation) bool { return !skipped(op.name) }) {
		return
	}
	w.keeperSocket = filepath.Join(w.folder, "budget")
	w.keeper = must.Get(share.Listen(w.dev, w.keeperSocket, share.WithBudget(w.sharedLimit())))
	w.bystander = must.Get(share.Join(w.ctx, w.dev, w.keeperSocket, share.MemberConfig{Name: "bystander"}))
	w.enlist(1, w.newSource(gpumem.AllocatorConfig{Name: "bystander", Limit: 4 * w.tenantPart(), Budget: w.bystander.Budget()}))
	for i := range w.tenants {
		w.join(&w.tenants[i])
	}
}

func (w *worker) join(t *tenant) {
	config := share.MemberConfig{Name: fmt.Sprintf("tenant %p", t), TurnSize: w.rng.IntN(2) * 3 * w.tenantPart()}
	t.membership = membership{Member: must.Get(share.Join(w.ctx, w.dev, w.keeperSocket, config)), last: must.Get(w.dev.NewEvent())}
	t.weightPool = must.Get(w.dev.NewAllocator(gpumem.AllocatorConfig{Name: "weights", Budget: t.Budget()}))
	t.statePool = must.Get(w.dev.NewAllocator(gpumem.AllocatorConfig{Name: "state", Budget: t.Budget(), MaxWait: maxWait}))
}

func asTenant(act func(*worker, *tenant) bool) func(*worker) bool {
	return func(w *worker) bool {
		t := &w.tenants[w.rng.IntN(tenantCount)]
		if !t.mu.TryLock() {
			return false
		}
		defer t.mu.Unlock()
		w.note("  tenant %p", t)
		return act(w, t)
	}
}

// inATurn does not wait for the work that it queues. It reports false if the turn did not come.
func (w *worker) inATurn(ctx context.Context, t *tenant, work func(inside context.Context) bool) bool {
	inside, end, err := t.BeginTurn(ctx)
	if !w.ok(err, context.DeadlineExceeded) {
		return false
	}
	defer end()
	w.ok(w.s.Wait(t.last))
	done := work(inside)
	w.ok(w.s.Record(t.last))
	return done
}

// patienceForATurn sometimes ends in the middle of a wake.
func (w *worker) patienceForATurn() (context.Context, context.CancelFunc) {
	if w.chance(5) {
		return w.soon()
	}
	return context.WithTimeout(w.ctx, turnPatience)
}

// takeTurn ends with work queued, which a sleep must wait for.
func (w *worker) takeTurn(t *tenant) bool {
	ctx, cancel := w.patienceForATurn()
	defer cancel()
	return w.inATurn(ctx, t, func(inside context.Context) bool {
		if t.graph == nil && !w.settleIn(inside, t) {
			return false
		}
		defer w.inTurn.Add(-1)
		w.expect(w.inTurn.Add(1) < tenantCount, "all the tenants are in turns: %+v", w.keeper.BudgetStatus())
		if w.chance(4) {
			w.note("  new weights")
			w.ok(t.weightPool.SetUnchanged(false))
			w.stall(w.s)
			w.write(w.part(t.weights))
			w.ok(t.weightPool.SetUnchanged(true))
		}
		w.ok(t.graph.Launch(w.s))
		t.replayed()
		w.verifyTenant(t)
		w.stall(w.s)
		w.fill(w.part(t.state))
		return true
	})
}

// readInATurn overlaps with other workers' turns, and has one inside its own.
func readInATurn(w *worker) bool {
	t := &w.tenants[w.rng.IntN(tenantCount)]
	if !t.mu.TryRLock() {
		return false
	}
	defer t.mu.RUnlock()
	ctx, cancel := w.patienceForATurn()
	defer cancel()
	return t.graph != nil && w.inATurn(ctx, t, func(inside context.Context) bool {
		w.inATurn(inside, t, func(context.Context) bool { w.stall(w.s); return true })
		w.verifyTenant(t)
		return true
	})
}

// verifyTenant must find it awake, so it does not wait for that as verify would.
func (w *worker) verifyTenant(t *tenant) {
	w.expect(!t.weightPool.Stats().Asleep && !t.statePool.Stats().Asleep, "a member sleeps in its turn")
	w.verify(t.weights)
	w.verify(t.state)
}

// wakeTenant counts only if the tenant was asleep. It has the others take turns until then.
func (w *worker) wakeTenant(t *tenant) bool {
	if t.graph == nil && !w.takeTurn(t) {
		return false
	}
	for tries := 0; !t.weightPool.Stats().Asleep; tries++ {
		if asTenant((*worker).takeTurn)(w); tries == 4*tenantCount {
			return false
		}
	}
	return w.takeTurn(t)
}

// settleIn goes on from wherever an earlier try ran out of time or memory.
func (w *worker) settleIn(ctx context.Context, t *tenant) bool {
	size := w.tenantPart()
	alloc := func(p *piece, pool *gpumem.Allocator) bool {
		if p.want != nil {
			return true
		}
		b, err := pool.AllocWait(ctx, w.s, size)
		if !w.ok(err, context.DeadlineExceeded) {
			return false
		}
		*p = piece{b, make([]byte, size)}
		w.write(*p)
		return true
	}
	if !alloc(&t.weights, t.weightPool) || !alloc(&t.state, t.statePool) {
		return false
	}
	w.ok(t.weightPool.SetUnchanged(true))
	dst, src := w.matched(w.part(t.state), t.weights)
	graph, err := w.s.Capture(func() error {
		scratch, err := t.statePool.Alloc(w.s, size)
		if err != nil {
			return err
		}
		view := must.Get(scratch.Slice(0, len(src.want)))
		return errors.Join(view.CopyFrom(w.s, src.buf), dst.buf.CopyFrom(w.s, view), scratch.Free())
	})
	t.graph, t.replayed = graph, func() { copy(dst.want, src.want) }
	return w.ok(err, gpumem.ErrOutOfMemory)
}

// rejoin mostly does nothing, since a tenant must live through some sleeps.
func (w *worker) rejoin(t *tenant) bool {
	if !w.chance(4) {
		return false
	}
	w.moveOut(t)
	w.join(t)
	return true
}

// moveOut needs no turn, whether the tenant sleeps or not.
func (w *worker) moveOut(t *tenant) {
	w.note("  move out")
	w.ok(errors.Join(t.graph.Close(), t.weights.buf.Free(), t.state.buf.Free(), t.last.Close()))
	w.ok(errors.Join(t.weightPool.Close(), t.statePool.Close(), t.Close()))
}

// closeTenancy first gives each tenant a turn, which must come now that nothing else needs the memory.
func (w *worker) closeTenancy() {
	if w.keeper == nil {
		return
	}
	w.s = w.newStream()
	for i := range w.tenants {
		t := &w.tenants[i]
		w.note("the last turn of tenant %p: %+v", t, w.keeper.BudgetStatus())
		if t.graph != nil {
			w.inATurn(w.ctx, t, func(context.Context) bool { w.verifyTenant(t); return true })
		}
		w.moveOut(t)
	}
	w.leave()
}

// closeKeeper follows the last trim of the bystander's pool.
func (w *worker) closeKeeper() {
	if w.keeper == nil {
		return
	}
	w.ok(w.bystander.Close())
	w.note("wait for the budget to be empty: %+v", w.keeper.BudgetStatus())
	for status := w.keeper.BudgetStatus(); status.Held > 0 || len(status.Members) > 0; status = w.keeper.BudgetStatus() {
		time.Sleep(time.Millisecond)
	}
	w.ok(w.keeper.Close())
}
