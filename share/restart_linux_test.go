package share

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// noSweeps leaves the roll as loose as it can be.
func noSweeps(s *budgetSettings) { s.timing.Heartbeat = time.Hour }

func (r *budgetRig) listed() map[string]int {
	bytes := map[string]int{}
	for _, e := range must.Get((&roll{path: r.path + ".members"}).read()) {
		bytes[e.Name] += e.Bytes
	}
	return bytes
}

func TestAClosingKeeperListsOnlyWhatIsHeld(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel, noSweeps)
	r.server.keeper.change(func(now time.Time) { r.server.keeper.swept = now })
	r.tenant(MemberConfig{Name: "a"}).fillInTurn(1)
	r.tenant(MemberConfig{Name: "b"}).fillInTurn(2)
	testkit.Eventually(t, "a has returned all", func() bool { return r.statusOf("a").Held == 0 })
	r.OK(r.server.Close())
	if got := r.listed(); got["a"] != 0 || got["b"] < modelSize {
		t.Errorf("the file has %v", got)
	}
}

func TestTheNextKeeperCountsTheLastServersOwnMember(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel)
	own := must.Get(r.server.Join(r.Ctx, MemberConfig{Name: "own"}))
	pool := r.NewAllocator(gpumem.AllocatorConfig{Budget: own.Budget()})
	held := must.Get(pool.AllocWait(r.Ctx, r.S, modelSize))
	r.OK(r.server.Close())
	_, err := r.server.Join(r.Ctx, MemberConfig{})
	r.Is(err, gpumem.ErrClosed)

	r.listen(oneModel)
	if got := r.statusOf("own").Held; got < modelSize {
		t.Errorf("the next keeper starts with %d bytes for it", got)
	}
	waiter := r.tenant(MemberConfig{Name: "waiter"}).allocLater(r.Ctx, modelSize)
	r.awaitState("own", "running")
	r.stillWaiting(waiter)
	r.OK(held.Free(), <-waiter)
}

// offerModel publishes memory that counts against the budget, and returns a function that gives it up as far as clients allow.
func (r *budgetRig) offerModel() (withdraw func()) {
	own := must.Get(r.server.Join(r.Ctx, MemberConfig{Name: "own"}))
	pool := r.NewAllocator(gpumem.AllocatorConfig{Name: "weights", Budget: own.Budget(), Shareable: true, ChunkSize: modelSize})
	r.Cleanup(func() { r.OK(r.server.Close()) }) // before the pool
	b, server := must.Get(pool.AllocWait(r.Ctx, r.S, modelSize)), r.server
	r.OK(server.Publish(r.Ctx, "x", testdev.AsBytes(b)))
	return func() {
		_ = server.Withdraw("x") // A closed server has done it.
		r.Free(b)
	}
}

func (r *budgetRig) client(role string) *puppet {
	p := r.puppet(role)
	p.expect("ready")
	return p
}

// takeAndRelease lets go of everything, and stays alive. It hangs up when it is told anything.
func takeAndRelease(ctx context.Context, path string) {
	l, _, err := connect(ctx, path)
	must.Do(err)
	must.Do(l.send(request{Op: opRelease, Leases: []uint64{ask(l, request{Op: opTake, All: true}).Tensors[0].Lease}}))
	ask(l, request{Op: opList})
	fmt.Println("ready")
	must.Get(fmt.Scanln())
	l.Close()
	awaitDeath()
}

func init() { roles["releaser"] = takeAndRelease }

func TestWhatALostClientMapsIsCountedUntilItExits(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel)
	withdraw := r.offerModel()
	lost := r.client("lingerer")
	r.client("releaser").order("")
	testkit.Eventually(t, "the clients have hung up", func() bool { return r.server.Stats().Clients == 0 })
	withdraw()
	waiter := r.tenant(MemberConfig{Name: "waiter"}).allocLater(r.Ctx, modelSize)
	r.awaitEvent("waits for memory.* member=waiter")
	r.stillWaiting(waiter)
	lost.kill()
	r.OK(<-waiter)
}

func TestTheNextKeepersCountWhatClientsStillMap(t *testing.T) {
	inParallelOnHost(t)
	const name = "clients of weights"
	r := newBudgetRig(t, oneModel, noSweeps)
	withdraw := r.offerModel()
	r.client("releaser").order("")
	testkit.Eventually(t, "a client that has left is struck off", func() bool { return r.listed()[name] == 0 })
	first, second := r.client("hoarder"), r.client("lingerer")
	r.client("releaser")
	if got := r.listed(); got[name] != modelSize {
		t.Errorf("a killed server would leave %v", got)
	}
	r.OK(r.server.Close())
	withdraw()
	for range 2 {
		r.OK(r.server.Close())
		r.listen(oneModel, func(s *budgetSettings) { s.absence = 0 })
	}
	big := r.tenant(MemberConfig{Name: "big"}).allocLater(r.Ctx, modelSize)
	r.awaitWaiting("big")
	r.OK(<-r.tenant(MemberConfig{Name: "small"}).allocLater(r.Ctx, 2*mib))
	first.kill()
	testkit.Eventually(t, "the other client is named", func() bool { return r.statusOf(name).PID == second.cmd.Process.Pid })
	r.stillWaiting(big)
	second.kill()
	r.OK(<-big)
}
