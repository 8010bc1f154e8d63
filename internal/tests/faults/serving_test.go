package faults

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/share"
)

// A replacement that fails must leave the old generation in service.
func TestSweepReplacingAModel(t *testing.T) {
	testdev.NeedLinux(t, "these features")
	sweep(t, func(r *session) {
		path := filepath.Join(r.folder(), "socket")
		server := must(share.Listen(r.Dev, path))
		r.atEnd(server.Close)
		publish := func(value byte) {
			a, model := r.NewAllocator(gpumem.AllocatorConfig{Shareable: true}), share.Model{Config: []byte{value}}
			model.Tensors = map[string]gpumem.Tensor{"x": r.tensorIn(a, 64), "y": r.tensorIn(a, 64)}
			check(errors.Join(model.Tensors["x"].Buffer().Fill(r.S, value), model.Tensors["y"].Buffer().Fill(r.S, value)))
			must(server.PublishModel(r.Ctx, "m", model))
		}
		publish(1)
		client := must(share.AttachWith(r.Ctx, r.Dev, path, share.WithModel("m")))
		r.atEnd(client.Close)
		take := func() share.Model {
			model, err := client.TakeModel(r.Ctx)
			check(fromText(err))
			r.atEnd(model.Free)
			return model
		}
		isWhole := func(model share.Model, value byte) {
			check(testkit.Compare(model.Config, []byte{value}))
			check(r.holds(r.S, model.Tensors["x"].Buffer(), same(value, 64)))
			check(r.holds(r.S, model.Tensors["y"].Buffer(), same(value, 64)))
		}
		old := take()
		if err := attempt(func() { publish(2) }); err != nil {
			isWhole(take(), 1)
			check(err)
		}
		must(client.WaitForNewer(r.Ctx, old.Generation))
		isWhole(take(), 2)
		check(server.WithdrawModel("m"))
		isWhole(old, 1)
	})
}

// despiteAFault repeats a step that the fault has stopped. The sweep injects only one, so any later error is a real one.
func despiteAFault(step func() error) {
	if step() != nil {
		check(step())
	}
}

// Each promise must have a copy of its own, whichever sleep or wake has failed on the way.
func TestSweepUnchangedPool(t *testing.T) {
	testdev.NeedLinux(t, "pools that sleep")
	sweep(t, func(r *session) {
		a := r.NewAllocator(gpumem.AllocatorConfig{})
		r.atEnd(a.Close)
		x := r.tensorIn(a, kib)
		for _, sleeps := range []int{1, 2} {
			data := r.scribble(x)
			check(a.SetUnchanged(true))
			for range sleeps {
				despiteAFault(func() error { return a.Sleep(r.Ctx) })
				despiteAFault(func() error { return a.Wake(r.Ctx) })
			}
			check(r.holds(r.S, x.Buffer(), data))
		}
	})
}

// member joins a budget, and has a pool under it.
func (r *session) member(path string) (*share.Member, *gpumem.Allocator) {
	m := must(share.Join(r.Ctx, r.Dev, path, share.MemberConfig{}))
	r.atEnd(m.Close)
	a := r.NewAllocator(gpumem.AllocatorConfig{Budget: m.Budget()})
	r.atEnd(a.Close)
	return m, a
}

// Two members take turns in a budget that fits one. Neither may lose its bytes, and the keeper must get everything back.
func TestSweepTurns(t *testing.T) {
	testdev.NeedLinux(t, "these features")
	const size = 2 * mib
	// All runs share a keeper, since a new one grants nothing at first.
	keeper := newSession(t.Context(), testdev.Open(t), nil)
	path := filepath.Join(keeper.folder(), "socket")
	server := must(share.Listen(keeper.Dev, path, share.WithBudget(size)))
	defer func() { check(errors.Join(server.Close(), keeper.end())) }()

	play := scenario(t, func(r *session) {
		var members [2]*share.Member
		var pools [2]*gpumem.Allocator
		var marks [2]gpumem.Buffer
		// The keeper leaves a member alone for a second after a sleep that has failed, unless it has a turn meanwhile.
		awaitOther := func(i int, wait func(context.Context) error) error {
			for patience := 50 * time.Millisecond; ; patience *= 2 {
				ctx, cancel := context.WithTimeout(r.Ctx, patience)
				err := wait(ctx)
				if cancel(); !errors.Is(err, context.DeadlineExceeded) || r.Ctx.Err() != nil {
					return err
				}
				if other := pools[1-i]; other != nil && other.Stats().Reserved > 0 {
					_, end, _ := members[1-i].BeginTurn(r.Ctx)
					end()
				}
			}
		}
		inATurn := func(i int, work func()) {
			end := func() {}
			despiteAFault(func() error {
				return awaitOther(i, func(ctx context.Context) (err error) { _, end, err = members[i].BeginTurn(ctx); return err })
			})
			defer end()
			work()
		}
		for i := range members {
			members[i], pools[i] = r.member(path)
			inATurn(i, func() {
				var b gpumem.Buffer
				check(awaitOther(i, func(ctx context.Context) (err error) { b, err = pools[i].AllocWait(ctx, r.S, size); return err }))
				r.atEnd(b.Free)
				marks[i] = r.View(b, mib, kib)
				check(errors.Join(marks[i].Fill(r.S, byte(i+1)), pools[i].SetUnchanged(i == 0)))
			})
		}
		for i := range members {
			inATurn(i, func() {
				check(expect(pools[1-i].Stats().Reserved == 0, "both members have memory"))
				check(r.holds(r.S, marks[i], same(byte(i+1), kib)))
			})
		}
	})
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		testkit.Eventually(t, fmt.Sprintf("the budget is empty after %+v", server.BudgetStatus()), func() bool { return server.BudgetStatus().Held == 0 })
		return play(dev)
	})
}
