package share

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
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
