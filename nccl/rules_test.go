package nccl_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/ncclstandin"
	"github.com/gpumem/gpumem/nccl"
)

// These are rules that NCCL does not check, or enforces by ending the communicator. The stand-in checks them.

func TestOlderReleasesLeaveNoJobOnAThread(t *testing.T) {
	newMachine(t, ncclstandin.Config{Version: 22105}).run(t, 2, func(g *rig) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		other := *g
		must.Pass(g.t, other.connect())
		g.checkBroadcast()
		other.checkBroadcast()
	})
}

func TestWindowsLieAlikeInTheirRegions(t *testing.T) {
	newMachine(t, ncclstandin.Config{}).run(t, 2, func(g *rig) {
		const page = 1024 // elements
		x := g.windowTensor(2 * page)
		_, err := g.comm.RegisterWindow(g.Ctx, g.slice(x, g.me*page, page).Buffer())
		wantError(g.t, err, group.ErrMismatch, "at byte 4096 of")
		_, err = g.comm.RegisterWindow(g.Ctx, g.slice(g.windowTensor(page+g.me<<20), 0, page).Buffer())
		wantError(g.t, err, group.ErrMismatch, "of a region of")
		r, err := g.comm.RegisterWindow(g.Ctx, g.slice(x, page, page).Buffer())
		if must.Pass(g.t, err); r.Window() == 0 {
			g.t.Error("ranks that agree got no window")
		}
	})
}

func TestFloat8NeedsHopperOnEveryRank(t *testing.T) {
	m := newMachine(t, ncclstandin.Config{BeforeHopper: true})
	m.cuda.SetAmpere(1 << 1)
	m.run(t, 2, func(g *rig) {
		x := g.tensor(dtype.Float8E5M2, 4, zero)
		wantError(g.t, g.queue(nccl.AllReduce(x, x, nccl.Sum)), errors.ErrUnsupported, "compute capability 9.0")
		must.Pass(g.t, g.queue(nccl.Broadcast(x, 0)))
		g.checkBroadcast()
	})
}

func TestBlockingCommunicatorsAreRefused(t *testing.T) {
	m := newMachine(t, ncclstandin.Config{})
	t.Setenv("NCCL_COMM_BLOCKING", "1")
	_, err := nccl.NewResource(m.open(t, 0), nccl.WithLibrary(m.Path))
	wantError(t, err, errors.ErrUnsupported, "NCCL_COMM_BLOCKING")
}

func TestAPanicLeavesNoThreadInAGroup(t *testing.T) {
	newMachine(t, ncclstandin.Config{}).run(t, 1, func(g *rig) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer func() {
			if recover() == nil {
				g.t.Error("the panic was swallowed")
			}
			wantError(g.t, g.comm.Err(), group.ErrFailed, "panic")
			must.Pass(g.t, g.comm.Close(g.Ctx))
		}()
		_ = g.comm.Do(g.Ctx, g.s, func(uintptr) error { panic("in the caller's function") })
	})
}
