package engine

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// start runs a call in the background. stillWaits fails if it ends within a moment, and end waits for it.
func (r *rig) start(call func() error) (stillWaits, end func()) {
	result := make(chan error, 1)
	go func() { result <- call() }()
	stillWaits = func() {
		r.Helper()
		select {
		case err := <-result:
			r.Fatalf("it returned %v too soon", err)
		case <-time.After(50 * time.Millisecond):
		}
	}
	return stillWaits, func() { r.OK(<-result) }
}

// stalledDrain returns once a drain is under way, which cannot end before finish.
func (r *rig) stalledDrain() (finish func()) {
	resume := r.stall(r.adopted())
	stillWaits, end := r.start(r.dev.Drain)
	for stillWaits(); r.drains.Load() == 0; {
		stillWaits()
	}
	return func() {
		resume()
		end()
	}
}

func TestADrainCoversWorkThatAnEarlierOneMissed(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	later := r.adopted()
	finish := r.stalledDrain()
	resume := r.stall(later)
	stillWaits, end := r.start(r.dev.Drain)
	stillWaits()
	go finish()
	stillWaits()
	resume()
	end()
}

func TestACaptureWaitsForADrain(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g, finish := r.graphPool(), r.stalledDrain()
	stillWaits, end := r.start(g.Begin)
	stillWaits()
	finish()
	end()
	r.OK(g.End())
}

type noLender struct{}

func (noLender) Borrow(int) {}
func (noLender) Refunded()  {}

func TestACaptureWaitsForASleepBetweenTurns(t *testing.T) {
	r, budget := newRig(t, gpumem.AllocatorConfig{}), new(core.Budget)
	grant := quota.NewGrant(budget.Meter(), noLender{})
	grant.Raise(8 * large)
	r.OK(budget.Share(r.dev.core, nil, grant))
	r.pool = r.newPool(gpumem.AllocatorConfig{Budget: (*gpumem.Budget)(budget)})
	r.alloc(0, large)
	g, resume := r.graphPool(), r.stall(r.adopted())

	ctx, cancel := context.WithTimeout(r.Ctx, 10*time.Second)
	defer cancel()
	stillDrains, rested := r.start(func() error { return budget.Rest(ctx) })
	for stillDrains(); r.drains.Load() == 0; {
		stillDrains()
	}
	stillWaits, begun := r.start(g.Begin)
	stillWaits()
	resume()
	begun()
	defer func() { r.OK(g.End()) }()
	rested()
	if !budget.Resting() {
		t.Error("the pool is awake")
	}
}

func TestAFailedDrainReleasesNothing(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	loan, _ := r.loan()
	freed, _ := r.freeBehindStall(loan)
	r.broken.Store(true)
	r.Is(r.dev.Drain(), errBroken)
	r.broken.Store(false)
	r.wantReuse(0, freed, false)
}

func TestTheProgramFollowsALoansEarlierWork(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	loan, _ := r.loan()
	freed, resume := r.freeBehindStall(loan)
	r.wantReuse(loan, freed, true)
	next := gpumem.Buffer(must.Get(r.table.Buffer(freed)).Handle())
	stillWaits, end := r.start(func() error { return next.Fill(r.S, 2) })
	stillWaits()
	resume()
	end()
	r.Sync(r.S)
	r.holds(freed, large, 2)
}

func TestNoAdoptedStreamIsAskedDuringACapture(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	first, second, g := r.adopted(), r.adopted(), r.graphPool()
	addr := r.alloc(first, large)
	r.OK(g.Begin())
	before := r.named.Load()
	r.free(addr)
	r.wantReuse(second, addr, false)
	if calls := r.named.Load() - before; calls != 0 {
		t.Errorf("%d calls asked about a stream", calls)
	}
	r.OK(g.End())
}

func TestALinkedStreamsCaptureIsLeftAlone(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	own, capturing := r.adopted(), r.adopted()
	addr := r.alloc(own, large)
	r.OK(r.dev.Link(own, capturing))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r.OK(r.drv.BeginCapture(driver.Stream(capturing)))
	r.free(addr)
	r.wantReuse(0, addr, false)
	r.OK(r.drv.DestroyGraph(must.Get(r.drv.EndCapture(driver.Stream(capturing)))))
	r.sync(own, capturing)
	r.wantReuse(0, addr, true)
}

func TestTheProgramsGraphKeepsABlockThatIsRecordedOnIt(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	addr := r.alloc(0, large)
	g := must.Get(r.S.Capture(func() error { return r.table.RecordStream(addr, r.S.Handle()) }))
	r.free(addr)
	r.OK(r.dev.Drain())
	r.Sync(r.S)
	r.wantReuse(0, addr, false)
	r.OK(g.Close())
}

func TestACaptureGetsTheMemoryOfAClosedGraphPool(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Limit: large, MaxWait: -1})
	for range 3 {
		g := r.dev.NewGraphPool()
		r.OK(g.Begin())
		addr, err := g.Alloc(r.pool, 0x100, large, 0)
		r.OK(g.End(), r.table.Free(addr), g.Close(), err)
	}
}

func TestGraphMemoryOfAnotherStreamStaysParkedWithoutADrain(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	g, other := r.graphPool(), r.graphPool()
	shared := r.graphAlloc(g, 0x100, large)
	r.OK(r.table.RecordStream(shared, 0x200), r.table.Free(shared), other.Begin(), g.Begin())
	r.Is(g.Restore(nil), gpumem.ErrCapturing)
	got := r.graphAlloc(g, 0x100, large)
	if r.OK(g.End(), other.End()); got == shared {
		t.Error("it was reused")
	}
}
