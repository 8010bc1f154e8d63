package share

import (
	"testing"
	"time"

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
