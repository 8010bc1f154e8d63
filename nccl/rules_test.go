package nccl_test

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

// These are rules that NCCL does not check, or enforces by ending the communicator. The stand-in checks them.

func TestOlderReleasesLeaveNoJobOnAThread(t *testing.T) {
	newMachine(t, standin.NCCLConfig{Version: 22105}).run(t, 2, func(g *commRank) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		other := *g
		g.OK(other.connect())
		g.checkBroadcast()
		other.checkBroadcast()
	})
}

func TestOlderReleasesStayOutOfOtherRanksPages(t *testing.T) {
	const variable = "NCCL_P2P_DIRECT_DISABLE"
	t.Setenv(variable, "")
	newMachine(t, standin.NCCLConfig{Version: 22304}).run(t, 2, (*commRank).checkBroadcast)
	if os.Getenv(variable) != "" {
		t.Error("the variable was set for a release that does not need it")
	}
	newMachine(t, standin.NCCLConfig{Version: 22203}).run(t, 2, (*commRank).checkBroadcast)

	t.Setenv(variable, "0")
	m := newMachine(t, standin.NCCLConfig{Version: 22203})
	m.run(t, 1, (*commRank).checkBroadcast)
	m.refuses(t, errors.ErrUnsupported, "unset $"+variable)
}

func TestMIGSlicesAreOneGPU(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	m.cuda.SliceOneGPU()
	m.refuses(t, errors.ErrUnsupported, "goroutines on one GPU")
}

func TestRanksThatSeeOnlyTheirOwnGPU(t *testing.T) {
	newMachine(t, standin.NCCLConfig{HiddenPeers: true}).refuses(t, group.ErrFailed, "--gpus-per-node")
}

// refuses checks that New fails on both of two ranks.
func (m machine) refuses(t *testing.T, want error, text string) {
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		g := newCommRank(t, r, m.open(t, r.Rank()), m.Path)
		g.Fails(g.connect(), want, text)
	})
}

func TestWindowsLieAlikeInTheirRegions(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		const page = 1024 // elements
		x := g.windowTensor(2 * page)
		_, err := g.comm.RegisterWindow(g.Ctx, g.slice(x, g.Me*page, page).Buffer())
		g.Fails(err, group.ErrMismatch, "at byte 4096 of")
		_, err = g.comm.RegisterWindow(g.Ctx, g.slice(g.windowTensor(page+g.Me<<20), 0, page).Buffer())
		g.Fails(err, group.ErrMismatch, "of a region of")
		r, err := g.comm.RegisterWindow(g.Ctx, g.slice(x, page, page).Buffer())
		if g.OK(err); r.Window() == 0 {
			g.Error("ranks that agree got no window")
		}
	})
}

func TestFloat8NeedsHopperOnEveryRank(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{BeforeHopper: true})
	m.cuda.SetAmpere(1 << 1)
	m.run(t, 2, func(g *commRank) {
		x := g.tensor(dtype.Float8E5M2, 4, zero)
		g.Fails(g.queue(nccl.AllReduce(x, x, nccl.Sum)), errors.ErrUnsupported, "compute capability 9.0")
		g.OK(g.queue(nccl.Broadcast(x, 0)))
		g.checkBroadcast()
	})
}

func TestBlockingCommunicatorsAreRefused(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	t.Setenv("NCCL_COMM_BLOCKING", "1")
	_, err := nccl.NewResource(m.open(t, 0), nccl.WithLibrary(m.Path))
	must.Fail(t, err, errors.ErrUnsupported, "NCCL_COMM_BLOCKING")
}

func TestAPanicLeavesNoThreadInAGroup(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 1, func(g *commRank) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer func() {
			if recover() == nil {
				g.Error("the panic was swallowed")
			}
			g.Fails(g.comm.Err(), group.ErrFailed, "panic")
			g.OK(g.comm.Close(g.Ctx))
		}()
		_ = g.comm.Do(g.Ctx, g.S, func(uintptr) error { panic("in the caller's function") })
	})
}
