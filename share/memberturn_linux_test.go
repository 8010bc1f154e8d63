package share

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (r *budgetRig) watchedTenant(name string) (*tenant, *faulty.Device) {
	dev, driver, err := testdev.OpenWrapped("")
	r.OK(err)
	r.Cleanup(func() { r.OK(dev.Close()) })
	return r.tenantOn(dev, MemberConfig{Name: name}), driver
}

func TestTurnsKeepContentsAddressesAndGraphs(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(12*mib, 1)
	end := a.begin()
	out, address := a.alloc(12*mib), a.Addr(weights)
	graph := must.Get(a.S.Capture(func() error { return out.CopyFrom(a.S, weights) }))
	end()
	other := b.load(24*mib, 2)
	for range 2 {
		r.awaitState("a", "asleep")
		r.Is(out.Fill(a.S, 0), gpumem.ErrAsleep)
		end = a.begin()
		r.OK(out.Fill(a.S, 0), graph.Launch(a.S))
		a.Holds(out, testkit.Noise(12*mib, 1))
		end()
		b.checkInTurn(other, 2)
	}
	if stats := b.pool.Stats(); a.Addr(weights) != address || stats.SleepCopy < 24*mib {
		t.Errorf("a buffer has moved, or the copy was not kept: %+v", stats)
	}
	r.awaitEvent("is asleep.* member=a")
}

func TestNobodySleepsInsideATurnOrBeforeItsWorkHasFinished(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(20*mib, 1)
	inside, end, err := a.BeginTurn(a.Ctx)
	r.OK(err)
	endSecond := a.begin()
	waiter := b.allocLater(r.Ctx, 20*mib)
	testkit.Eventually(t, "a has the order to sleep", func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.holdBack = timeout
		return a.sleepFor != nil
	})
	late := a.turnLater(r.Ctx)
	r.OK(<-a.turnLater(inside))
	a.alloc(4 * mib)
	endSecond()
	endSecond()
	r.stillWaiting(late)
	r.stillWaiting(waiter)

	resume := a.Stall(a.S)
	r.OK(weights.Fill(a.S, 7))
	end()
	r.stillWaiting(waiter)
	resume()
	r.OK(<-waiter, <-late)
	defer a.begin()()
	(&sharer{Rig: a.Rig}).wantFilled(a.S, weights, 7)
}

func TestATurnInsideAnotherGetsInWithoutItsContext(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a := r.tenant(MemberConfig{Name: "a"})
	a.load(20*mib, 1)
	end := a.begin()
	waiter := r.tenant(MemberConfig{Name: "b"}).allocLater(r.Ctx, 20*mib)
	testkit.Eventually(t, "a has the order to sleep", func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.holdBack = grace
		return a.sleepFor != nil
	})
	a.begin()()
	end()
	r.OK(<-waiter)
}

func TestAMemberWithNoTurnsOrWithAHoldStaysAwake(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	plain, holder := r.tenant(MemberConfig{Name: "plain"}), r.tenant(MemberConfig{Name: "holder"})
	plain.alloc(24 * mib)
	release := must.Get(holder.load(24*mib, 1).Hold())
	waiter := r.tenant(MemberConfig{Name: "waiter"}).allocLater(r.Ctx, 30*mib)
	r.awaitEvent("waits for memory")
	r.stillWaiting(waiter)
	release()
	r.OK(<-waiter)
	if plain.pool.Stats().Asleep {
		t.Error("a member with no turns sleeps")
	}
}

func TestAWakeOverlapsTheSleepAndUsesLargePages(t *testing.T) {
	inParallelOnHost(t)
	const size = 40 * mib
	r := newBudgetRig(t, 42*mib)
	waker, wakersDriver := r.watchedTenant("waker")
	sleeper, sleepersDriver := r.watchedTenant("sleeper")
	weights := waker.load(size, 1)
	sleeper.load(size, 2)
	r.awaitState("waker", "asleep")

	var created, unmapped atomic.Int32
	wakersDriver.FailWhen(func(method string) error {
		if method == "CreatePage" {
			created.Add(1)
		}
		return nil
	})
	sleepersDriver.FailWhen(func(method string) error {
		if method == "Unmap" && unmapped.Add(1) == 2 { // Its last piece waits for the waker's first.
			for created.Load() == 0 && r.Ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
		}
		return nil
	})
	waker.checkInTurn(weights, 1)
	if unmapped.Load() < 2 || created.Load() != 2 { // of 32 MiB and 8
		t.Errorf("the sleep took %d unmappings, and the wake %d pages", unmapped.Load(), created.Load())
	}
}

func TestAnUnchangedPoolIsCopiedOnce(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 8*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights, spare, other := a.load(2*mib, 1), a.load(2*mib, 0), b.load(8*mib, 2)
	// A write that breaks the promise shows whether the sleep made a copy.
	writeAndSwitch := func(before func(), seed, want int) {
		t.Helper()
		end := a.begin()
		before()
		a.Write(weights, testkit.Noise(2*mib, seed))
		end()
		b.checkInTurn(other, 2)
		a.checkInTurn(weights, want)
	}
	promise := func() { r.OK(a.pool.SetUnchanged(true)) }
	writeAndSwitch(promise, 3, 3)
	writeAndSwitch(func() { a.Free(spare) }, 4, 3)
	writeAndSwitch(promise, 5, 5)
	if !a.pool.Stats().Unchanged {
		t.Error("the statistics do not show the promise")
	}
	writeAndSwitch(func() { a.Free(a.alloc(256)) }, 6, 6)
	writeAndSwitch(func() {}, 7, 7)
	var cache gpumem.Buffer
	writeAndSwitch(func() { cache = a.Own(a.pool.Alloc(a.S, 256, gpumem.WithMaxSize(mib))); promise() }, 8, 8)
	writeAndSwitch(func() { must.Get(cache.Resize(a.S, 512)) }, 9, 9)
	writeAndSwitch(func() { cache = must.Get(cache.Resize(a.S, 1024)); must.Get(cache.Resize(a.S, 256)); promise() }, 12, 12)
	writeAndSwitch(func() { must.Get(cache.Resize(a.S, 1024)) }, 13, 13) // by a handle that has this length already
	writeAndSwitch(promise, 10, 10)
	writeAndSwitch(func() { r.OK(a.pool.SetUnchanged(false)) }, 11, 11)
	r.Is(a.Dev.Allocator(gpumem.Pinned).SetUnchanged(true), errors.ErrUnsupported)
}

func TestATurnThatCannotBeginLosesNothing(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(20*mib, 1)
	held := b.alloc(20 * mib)
	r.Fails(<-a.turnLater(r.Within(grace).Ctx), context.DeadlineExceeded)
	r.awaitState("a", "asleep")
	r.OK(a.Budget().SetLimit(10 * mib))
	r.Fails(<-a.turnLater(r.Ctx), gpumem.ErrOutOfMemory, "needs 20.0 MiB", `"b" holds`)
	r.OK(a.Budget().SetLimit(0), held.Free())
	a.checkInTurn(weights, 1)
}

func TestEveryDriverFailureInASwitchLosesNothing(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 2*mib, impatient)
	a, driver := r.watchedTenant("a")
	b := r.tenant(MemberConfig{Name: "b"})
	weights, other := a.load(4096, 1), b.load(4096, 2)
	for n := 1; ; n++ {
		a.checkInTurn(weights, 1)
		driver.FailNth(n)
		b.checkInTurn(other, 2)
		<-a.turnLater(r.Ctx) // It may be the one to fail.
		fired := driver.Fired()
		driver.FailNth(0)
		if !fired {
			return
		}
	}
}

// Without the size, each could get its first half and wait for the second.
func TestTurnsOfAKnownSizeNeverDeadlock(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	var group errgroup.Group
	var inTurn atomic.Int32
	for i := range 3 {
		m := r.tenant(MemberConfig{Name: fmt.Sprint(i), TurnSize: 24 * mib})
		weights := m.load(8*mib, i)
		group.Go(func() error {
			for range 4 {
				_, end, err := m.BeginTurn(r.Ctx)
				if err != nil {
					return err
				}
				if inTurn.Add(1) > 1 {
					t.Error("two turns are open")
				}
				scratch, err := m.pool.Alloc(m.S, 16*mib)
				err = errors.Join(err, weights.Fill(m.S, 1), scratch.Free(), m.S.Sync(r.Ctx))
				inTurn.Add(-1)
				if end(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	r.OK(group.Wait())
}

func TestManyMembersAndGoroutinesTakeTurns(t *testing.T) {
	inParallelOnHost(t)
	const budget = 24 * mib
	r := newBudgetRig(t, budget)
	var workers sync.WaitGroup
	var tenants []*tenant
	var weights []gpumem.Buffer
	for i := range 4 {
		tenants = append(tenants, r.tenant(MemberConfig{Name: fmt.Sprint(i), TurnSize: i % 2 * 12 * mib}))
		weights = append(weights, tenants[i].load(6*mib, i))
	}
	for worker := range 2 * len(tenants) {
		i := worker / 2
		m, s, random := tenants[i], tenants[i].NewStream(), rand.New(rand.NewPCG(uint64(worker), 0))
		want := testkit.Noise(6*mib, i)
		workers.Go(func() {
			for range 12 {
				ctx, cancel := context.WithCancel(r.Ctx)
				if random.IntN(4) == 0 {
					time.AfterFunc(time.Duration(random.IntN(5000))*time.Microsecond, cancel)
				}
				if _, end, err := m.BeginTurn(ctx); err == nil {
					scratch, _ := m.pool.AllocWait(r.Within(grace).Ctx, s, (1+random.IntN(3))*mib)
					got, err := testdev.ReadAll(r.Ctx, s, weights[i])
					if err = errors.Join(err, testkit.Compare(got, want), scratch.Free()); err != nil {
						t.Error(err)
					}
					end()
				} else if !errors.Is(err, context.Canceled) {
					t.Error(err)
				}
				if cancel(); r.server.BudgetStatus().Held > budget {
					t.Error("the budget is passed")
				}
			}
		})
	}
	workers.Wait()
}

func TestAWakeTakesTheMembersOwnIdleMemory(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(20*mib, 1)
	r.OK(<-b.allocLater(r.Ctx, 30*mib), b.pool.Close())
	r.awaitState("a", "asleep")
	sleepless := a.NewAllocator(gpumem.AllocatorConfig{Budget: a.Budget(), ChunkSize: 16 * mib, MaxWait: timeout})
	a.Free(a.Own(sleepless.Alloc(a.S, 16*mib)))
	a.checkInTurn(weights, 1)
}

func TestAWaiterThatCannotSleepDoesNotKeepTrying(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	dev, driver, err := testdev.OpenWrapped("")
	r.OK(err)
	t.Cleanup(func() { r.OK(dev.Close()) })
	a, b := r.tenantOn(dev, MemberConfig{Name: "a", TurnSize: 24 * mib}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(4*mib, 1)
	held := b.alloc(20 * mib)
	var tries atomic.Int32
	driver.FailWhen(func(method string) error {
		if method != "Alloc" {
			return nil
		}
		tries.Add(1)
		return errors.New("no memory can be pinned")
	})
	waiter := a.turnLater(r.Ctx)
	testkit.Eventually(t, "a sleep has failed", func() bool { return tries.Load() > 0 })
	r.stillWaiting(waiter)
	if tries.Load() > 1 {
		t.Errorf("it tried %d times", tries.Load())
	}
	driver.FailWhen(nil)
	r.OK(held.Free(), <-waiter)
	a.checkInTurn(weights, 1)
}

func TestAHeldBackTurnCannotKeepWhatTheSleepHasFreed(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 32*mib)
	a, b := r.tenant(MemberConfig{Name: "a", TurnSize: 24 * mib}), r.tenant(MemberConfig{Name: "b", TurnSize: 24 * mib})
	for range 20 {
		end := a.begin()
		var served atomic.Bool
		waiter := outcomeOf(func() error {
			_, end, err := b.BeginTurn(r.Ctx)
			served.Store(true)
			end()
			return err
		})
		testkit.Eventually(t, "a has the order to sleep", func() bool {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.holdBack = timeout
			return a.sleepFor != nil
		})
		end()
		end = a.begin()
		if !served.Load() {
			t.Error("the next turn came before the member that was waiting")
		}
		end()
		r.OK(<-waiter)
	}
}

func TestATurnWaitsForMemoryThatIsHeldOutsideTheBudget(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("it needs a device with little memory")
	}
	t.Parallel()
	r := newBudgetRig(t, 8*mib)
	a, b := r.tenantOn(testdev.Open(t, gpumem.WithHostCapacity(8*mib)), MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	weights := a.load(4*mib, 1)
	r.OK(<-b.allocLater(r.Ctx, 8*mib), b.pool.Close())
	outside := a.Own(a.S.Alloc(6 * mib))
	for err := error(nil); !strings.Contains(fmt.Sprint(err), "the device lacked memory"); { // A slow grant gives another reason.
		err = <-a.turnLater(r.Within(grace).Ctx)
		r.Fails(err, context.DeadlineExceeded)
		r.OK(r.Ctx.Err())
	}
	waiter := a.turnLater(r.Ctx)
	r.stillWaiting(waiter)
	r.Free(outside)
	must.Get(a.Dev.Allocator(gpumem.GPU).Trim(r.Ctx, 0))
	r.OK(<-waiter)
	a.checkInTurn(weights, 1)
}
