package testranks

import (
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// Member adds a rank's group to the rig. Its Fail is the group's, so pass its TB where a test is wanted.
type Member struct {
	testdev.Rig
	*group.Group
	Me, N int // the rank and the group's size
	Step  func() error
}

// On gives the rank a device and a new stream of it.
func (r *Rank) On(tb testing.TB, dev *gpumem.Device) Member {
	tb.Helper()
	rig := testdev.Rig{TB: tb, Ctx: r.Ctx, Dev: dev, S: testdev.NewStream(tb, dev)}
	return Member{Rig: rig, Group: r.Group, Me: r.Rank(), N: r.Size(), Step: r.Step}
}
