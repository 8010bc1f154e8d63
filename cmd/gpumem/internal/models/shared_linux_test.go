package models

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/share"
)

// join returns another member of the budget, and its pool.
func (r *rig) join(config share.MemberConfig) (*share.Member, *gpumem.Allocator) {
	member := must.Get(share.Join(r.Ctx, r.Dev, r.socket, config))
	return member, r.NewAllocator(gpumem.AllocatorConfig{Budget: member.Budget(), PageSize: page})
}

func (r *rig) beginTurn(member *share.Member) (end func()) {
	r.Helper()
	_, end, err := member.BeginTurn(r.Ctx)
	r.OK(err)
	return end
}

func (r *rig) modelsWaitFor(pages int) {
	r.Helper()
	testkit.Eventually(r, "the keeper has the models' want", func() bool {
		return slices.ContainsFunc(r.catalog.server.BudgetStatus().Members, func(m share.MemberStatus) bool {
			return m.Name == memberName && m.Wanted == pages*page
		})
	})
}

func TestIdleModelsMakeRoomForAMember(t *testing.T) {
	t.Parallel()
	r := newSharedRig(t, 4, 0, time.Minute)
	r.add("a", 2, 1)
	r.add("b", 2, 2)
	defer r.use("a", 1).Close()
	r.OK(r.use("b", 2).Close())
	r.reaches("a loaded 1 2, b loaded 0 2")
	_, pool := r.join(share.MemberConfig{})
	r.Own(pool.AllocWait(r.Ctx, r.S, 2*page))
	r.reaches("a loaded 1 2, b unloaded 0 0")
}

// By the catalog's own count a and b both fit, so it is the keeper that has one unloaded, during the other's reservation.
func TestModelsMakeRoomByUnloadingAndBySleep(t *testing.T) {
	t.Parallel()
	r := newSharedRig(t, 4, 0, time.Minute)
	r.add("a", 2, 1)
	r.add("b", 2, 2)
	r.add("c", 4, 3)
	member, pool := r.join(share.MemberConfig{})
	held, data := r.Own(pool.AllocWait(r.Ctx, r.S, 2*page)), testkit.Noise(2*page, 1)
	r.Write(held, data)
	r.beginTurn(member)()

	r.OK(r.use("a", 1).Close())
	r.reaches("a loaded 0 2, b unloaded 0 0, c unloaded 0 0")
	r.OK(r.use("b", 2).Close())
	r.reaches("a unloaded 0 0, b loaded 0 2, c unloaded 0 0")
	if pool.Stats().Reserved == 0 {
		t.Error("the member was put to sleep, though unloading a model was enough")
	}

	r.OK(r.use("c", 3).Close())
	if reserved := pool.Stats().Reserved; reserved != 0 {
		t.Errorf("the member has %d bytes beside a model that fills the budget", reserved)
	}
	defer r.beginTurn(member)()
	r.Holds(held, data)
	r.reaches("a unloaded 0 0, b unloaded 0 0, c unloaded 0 0")
}

func TestAWaitAtTheKeeperHoldsUpNoClientAndCanBeEnded(t *testing.T) {
	t.Parallel()
	r := newSharedRig(t, 4, 0, time.Minute)
	r.add("a", 1, 1)
	r.add("b", 2, 2)
	defer r.use("a", 1).Close()
	_, pool := r.join(share.MemberConfig{})
	held := must.Get(pool.AllocWait(r.Ctx, r.S, 3*page))

	client, outcome := r.useLater("b", 2)
	r.modelsWaitFor(2)
	r.OK(r.use("a", 1).Close())
	r.reaches("a loaded 1 1, b waiting 1 0")
	r.OK(r.change(control.OpRemove, "b", ""))
	r.Fails(outcome(), share.ErrNotFound, "removed")
	r.OK(client.Close())
	r.modelsWaitFor(0)

	r.add("b", 2, 3)
	client, outcome = r.useLater("b", 3)
	r.modelsWaitFor(2)
	r.Free(held)
	r.OK(outcome(), client.Close())
}

func TestErrorsSayWhoHasTheBudget(t *testing.T) {
	t.Parallel()
	r := newSharedRig(t, 4, 0, 0)
	r.Fails(r.change(control.OpAdd, "big", r.write("big", 5, 1)), gpumem.ErrOutOfMemory, "the budget is 8.0 MiB")
	r.add("a", 2, 1)
	r.OK(r.use("a", 1).Close()) // A MaxWait of 0 still lets the keeper answer.
	_, pool := r.join(share.MemberConfig{Name: "hog", Guarantee: page})
	r.Own(pool.AllocWait(r.Ctx, r.S, 3*page))
	r.Fails(r.change(control.OpAdd, "big", r.write("big", 4, 1)), gpumem.ErrOutOfMemory, "guarantees leave 6.0 MiB")
	client, outcome := r.useLater("a", 1)
	r.Fails(outcome(), gpumem.ErrOutOfMemory, `"hog" holds 6.0 MiB`, "--budget")
	r.OK(client.Close())
}

func TestALimitHoldsWithinTheBudget(t *testing.T) {
	t.Parallel()
	r := newSharedRig(t, 8, 2, time.Minute)
	r.add("a", 2, 1)
	r.add("b", 2, 2)
	first := r.use("a", 1)
	client, outcome := r.useLater("b", 2)
	r.reaches("a loaded 1 2, b waiting 1 0")
	r.OK(first.Close(), outcome(), client.Close())
	r.reaches("a unloaded 0 0, b loaded 0 2")
}

func TestIdleModelsMakeRoomWhenOnlyTheDeviceIsShort(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("it needs a device with little memory")
	}
	for _, bounds := range [][2]int{{4, 0}, {0, 4}} {
		r := newSharedRig(t, bounds[0], bounds[1], time.Minute, gpumem.WithHostCapacity(4*page))
		r.add("a", 2, 1)
		r.add("b", 2, 2)
		outsider := must.Get(r.catalog.dev.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}))
		r.Own(outsider.Alloc(testdev.NewStream(t, r.catalog.dev), page))
		r.OK(r.use("a", 1).Close())
		r.reaches("a loaded 0 2, b unloaded 0 0")
		r.OK(r.use("b", 2).Close())
		r.reaches("a unloaded 0 0, b loaded 0 2")
	}
}

func TestALoadIsNotRefusedAsADeadlock(t *testing.T) {
	t.Parallel()
	const maxWait = 3500 * time.Millisecond // beyond the keeper's time for a deadlock
	r := newSharedRig(t, 4, 0, maxWait)
	r.add("a", 1, 1)
	r.add("b", 2, 2)
	holder := r.use("a", 1)
	_, pool := r.join(share.MemberConfig{Name: "worker"})
	r.Own(pool.AllocWait(r.Ctx, r.S, 2*page))
	grown := later(func() error {
		b, err := pool.AllocWait(r.Ctx, r.S, 2*page)
		return errors.Join(err, b.Free())
	})
	client, outcome := r.useLater("b", 2)
	r.Fails(outcome(), gpumem.ErrOutOfMemory, "no room came within 3.5s")
	r.OK(client.Close(), holder.Close(), grown())
}
