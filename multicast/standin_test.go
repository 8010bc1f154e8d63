package multicast

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// These tests use the stand-in driver, which is no GPU: they check the calls and their order, not the hardware.

// The results of the driver's that the tests use.
const invalidDevice, illegalState, notPermitted = 101, 401, 800

// machine is what the stand-in poses as.
type machine struct {
	standin.Config
	nvswitch, fabric standin.State
	ranks, nodes     int
}

func (c machine) build(t *testing.T) *standin.Driver {
	if testdev.OnGPU {
		t.Skip("the stand-in needs no GPU")
	}
	lib := standin.New(t, c.Config)
	lib.SetSwitch(c.nvswitch)
	lib.SetFabric(c.fabric)
	return lib
}

func (c machine) open(t *testing.T, r *testranks.Rank, lib *standin.Driver) (*multicastRank, *faulty.Device) {
	return audited(t, r, fmt.Sprint("cuda:", r.Rank()%c.GPUs), testdev.Options{Library: lib.Path})
}

func (c machine) play(t *testing.T, lib *standin.Driver, fn func(*multicastRank)) {
	testranks.Run(t, testranks.Config{Size: c.ranks, Nodes: c.nodes, Timeout: 20 * time.Second}, func(t *testing.T, r *testranks.Rank) {
		p, _ := c.open(t, r, lib)
		fn(p)
	})
}

var (
	threeGPUs = standin.Config{GPUs: 3}
	switched  = machine{threeGPUs, standin.Working, standin.Working, 3, 1}
	twoNodes  = machine{standin.Config{GPUs: 2}, standin.Working, standin.Working, 2, 2}
)

func TestPathsOnTheStandIn(t *testing.T) {
	for name, c := range map[string]struct {
		machine
		force   Option
		path    Path
		handles Handles
		reason  string
	}{
		"switch":        {switched, nil, Switch, Descriptors, ""},
		"forced fabric": {switched, WithHandles(Fabric), Switch, Fabric, ""},
		"forced peer":   {switched, WithPath(Peer), Peer, Descriptors, "asked for"},
		"two nodes":     {twoNodes, nil, Switch, Fabric, ""},
		"no switch":     {machine{threeGPUs, standin.Absent, standin.Working, 3, 2}, nil, Peer, Fabric, "NVSwitch"},
		"lossy switch":  {machine{threeGPUs, standin.Faulty, standin.Absent, 3, 1}, nil, Peer, Descriptors, "read back wrong"},
		"shared GPUs":   {machine{standin.Config{GPUs: 2}, standin.Working, standin.Faulty, 3, 1}, nil, Peer, Descriptors, "share one"},
		"one rank":      {machine{threeGPUs, standin.Working, standin.Absent, 1, 1}, nil, Peer, Descriptors, "two or more"},
		"old driver": {
			machine{standin.Config{GPUs: 2, Version: 12000}, standin.Working, standin.Absent, 2, 1}, nil, Peer, Descriptors, "cuMulticast",
		},
		"no registration": {
			machine{standin.Config{GPUs: 1, RegisterResult: notPermitted}, standin.Absent, standin.Absent, 2, 1}, nil, Peer, Descriptors, "NVSwitch",
		},
	} {
		t.Run(name, func(t *testing.T) {
			c.play(t, c.build(t), func(p *multicastRank) {
				m := p.alloc(blockSize, c.force, nearWrap(0))
				if info := m.Info(); info.Path != c.path || info.Handles != c.handles {
					p.Fatalf("the ranks chose %v", info)
				}
				if _, err := m.Multicast(); c.path == Switch {
					p.OK(err)
				} else {
					p.Fails(err, errors.ErrUnsupported, c.reason)
				}
				p.checkEverything(m, []dtype.Type{dtype.Float32})
			})
		})
	}
}

func TestSwitchFailsOnOneRank(t *testing.T) {
	lib := switched.build(t)
	for _, c := range []struct {
		function string
		nth      int
	}{
		{"cuMulticastGetGranularity", 2}, {"cuMulticastCreate", 1}, {"cuMulticastAddDevice", 1}, {"cuMulticastAddDevice", 3},
		{"cuMemImportFromShareableHandle", 3*2 + 1}, {"cuMulticastBindMem", 2}, {"cuMemMap", 3*3 + 2},
	} {
		lib.Fail(c.function, c.nth, illegalState)
		switched.play(t, lib, func(p *multicastRank) {
			m := p.alloc(1000)
			_, err := m.Multicast()
			p.Fails(err, errors.ErrUnsupported, c.function, "401")
			p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
		})
		lib.Fail(c.function, c.nth, illegalState)
		switched.play(t, lib, func(p *multicastRank) { p.Fails(p.life(false, WithPath(Switch)), nil, c.function) })
	}
}

func TestAFullSwitch(t *testing.T) {
	lib := switched.build(t)
	lib.SetSwitchSlots(1)
	switched.play(t, lib, func(p *multicastRank) {
		first := p.alloc(1000, WithPath(Switch))
		_, err := Alloc(p.Ctx, p.Group, p.Dev, 1000, WithPath(Switch))
		p.Fails(err, gpumem.ErrOutOfMemory, "the switch is probably full", "WithPath(Peer)")
		p.Fails(first.Resize(p.Ctx, 2000), gpumem.ErrOutOfMemory, "the switch is probably full")
		second := p.alloc(1000)
		_, err = second.Multicast()
		p.Fails(err, errors.ErrUnsupported, "the switch is probably full")
		p.OK(errors.Join(p.sumOnce(first), p.sumOnce(second), first.Close(p.Ctx)))
		p.OK(p.Barrier(p.Ctx)) // The slot is free once every rank has unbound.
		p.OK(second.Resize(p.Ctx, 2000))
		if info := second.Info(); info.Path != Switch {
			p.Errorf("with the slot free again, the ranks chose %v", info)
		}
		p.OK(second.Close(p.Ctx))
	})
}

func TestGPUsWithoutPeerAccess(t *testing.T) {
	c := machine{Config: threeGPUs, ranks: 2}
	lib := c.build(t)
	lib.Fail("cuMemSetAccess", c.ranks+1, invalidDevice) // Each rank maps its own block first.
	c.play(t, lib, func(p *multicastRank) { p.Fails(p.life(false), nil, "cuMemSetAccess", "needs peer access", "nccl") })
}

func TestRanksThatSeeOnlyTheirOwnGPU(t *testing.T) {
	lib := switched.build(t)
	lib.HidePeers()
	for _, handles := range []Handles{Descriptors, Fabric} {
		switched.play(t, lib, func(p *multicastRank) {
			p.Fails(p.life(false, WithHandles(handles)), nil, "INVALID_DEVICE", "cannot see", "--gpus-per-node")
		})
	}
}

func TestFabricThatIsOnlyOffered(t *testing.T) {
	c := twoNodes
	c.fabric = standin.Faulty
	lib := c.build(t)
	c.play(t, lib, func(p *multicastRank) {
		p.Fails(p.Dev.Require(gpumem.FeatureFabric), errors.ErrUnsupported, "NOT_PERMITTED")
		p.Fails(p.life(false), errors.ErrUnsupported, "several nodes", "NOT_PERMITTED", "IMEX")
	})
	lib.SetFabric(standin.Working)
	c.play(t, lib, func(p *multicastRank) {
		p.Fails(p.life(false, WithHandles(Descriptors)), errors.ErrUnsupported, "several nodes")
	})
	lib.Fail("cuMemImportFromShareableHandle", 2, notPermitted)
	c.play(t, lib, func(p *multicastRank) { p.Fails(p.life(false), nil, "NOT_PERMITTED") })
	c.GPUs = 1
	c.play(t, lib, func(p *multicastRank) { p.Fails(p.life(false), errors.ErrUnsupported, "share a process and a GPU") })
}

func TestEachSwitchCallFails(t *testing.T) {
	c := twoNodes
	c.nodes = 1
	lib := c.build(t)
	sweepDriver(t, testranks.Config{Size: c.ranks}, 1, func(t *testing.T, r *testranks.Rank) (*multicastRank, *faulty.Device) {
		return c.open(t, r, lib)
	})
}

func TestWaitsOnDeviceMemoryAreReleased(t *testing.T) {
	c := machine{threeGPUs, standin.Absent, standin.Working, 3, 3}
	c.play(t, c.build(t), func(p *multicastRank) { p.outliveRank(func() { p.Fail(nil) }) })
}

func TestSiblingsQueueNoWaitBeforeItsStore(t *testing.T) {
	c := machine{Config: standin.Config{GPUs: 1}, ranks: 2}
	lib := c.build(t)
	c.play(t, lib, func(p *multicastRank) {
		m := p.alloc(1)
		before := lib.Calls("cuStreamBatchMemOp")
		p.OK(p.Barrier(p.Ctx))
		if p.Me == 1 {
			time.Sleep(50 * time.Millisecond)
			if lib.Calls("cuStreamBatchMemOp") != before {
				p.Error("rank 0 queued its wait first")
			}
			p.OK(m.Signal(p.S, 0))
		} else {
			p.OK(m.Wait(p.S, 1))
		}
		p.OK(m.Close(p.Ctx))
	})
}

func TestLostDeviceFailsTheGroup(t *testing.T) {
	c := machine{Config: threeGPUs, ranks: 2}
	lib := c.build(t)
	testranks.Run(t, testranks.Config{Size: c.ranks, Timeout: 10 * time.Second}, func(t *testing.T, r *testranks.Rank) {
		p, drv := c.open(t, r, lib)
		m := p.alloc(1)
		if p.Barrier(p.Ctx) == nil && p.Me == 1 {
			drv.FailWhen(func(string) error { drv.FailWhen(nil); return gpumem.ErrDeviceLost })
		}
		p.Fails(m.Barrier(p.S), gpumem.ErrDeviceLost, "rank 1")
		p.Fails(m.Close(p.Ctx), gpumem.ErrDeviceLost)
	})
}

func TestBarriersOnTheStandIn(t *testing.T) {
	oneGPU := machine{Config: standin.Config{GPUs: 1}, ranks: 3}
	for name, c := range map[string]struct {
		machine
		force     Option
		kind      BarrierKind
		oneLaunch int
	}{
		"a GPU each":            {switched, nil, Flags, math.MaxInt},
		"one GPU":               {oneGPU, nil, Flags, 3 * 22 * 16 << 10}, // half of its multiprocessors
		"one GPU, forced":       {oneGPU, WithBarrier(StreamOps), StreamOps, 0},
		"two nodes, forced":     {twoNodes, WithBarrier(StreamOps), StreamOps, 0},
		"registration is alias": {machine{Config: standin.Config{GPUs: 2, AliasRegistered: true}, ranks: 2}, nil, Flags, math.MaxInt},
	} {
		t.Run(name, func(t *testing.T) {
			lib := c.build(t)
			c.play(t, lib, func(p *multicastRank) {
				m := p.alloc(blockSize, c.force)
				if info := m.Info(); info.Barrier != c.kind || info.OneLaunchLimit != c.oneLaunch {
					p.Fatalf("the ranks chose %v", info)
				}
				launches, operations := lib.Calls("cuLaunchKernel"), lib.Calls("cuStreamBatchMemOp")
				p.OK(p.Barrier(p.Ctx))
				p.OK(errors.Join(m.AllReduce(p.S, must.Get(TensorAt(must.Get(m.Local()), dtype.Float32, 0, 4096))), p.Barrier(p.Ctx)))
				launches, operations = lib.Calls("cuLaunchKernel")-launches, lib.Calls("cuStreamBatchMemOp")-operations
				if c.kind == Flags && (launches != p.N || operations != 0) {
					p.Errorf("a sum took %d launches and %d batches of memory operations", launches, operations)
				}
				p.OK(p.Barrier(p.Ctx))
				lowerLimits(m)
				p.checkEverything(m, []dtype.Type{dtype.Float32})
			})
		})
	}
}

func TestASharedGPURunsOutOfRoomForFlags(t *testing.T) {
	c := machine{Config: standin.Config{GPUs: 1}, ranks: 4}
	c.play(t, c.build(t), func(p *multicastRank) {
		all, blocks := []*Memory{p.alloc(1000)}, 0
		first := all[0].Info()
		for m := all[0]; m.Info().Barrier == Flags; m = all[len(all)-1] {
			blocks += m.Info().OneLaunchLimit >> 14
			all = append(all, p.alloc(1000))
		}
		if last := all[len(all)-1].Info(); blocks > 132 || len(all) < 4 || !strings.Contains(last.String(), "room for kernels") {
			p.Errorf("%d memories may have %d blocks spinning, and the last has %v", len(all), blocks, last)
		}
		_, err := Alloc(p.Ctx, p.Group, p.Dev, 1000, WithBarrier(Flags))
		p.Fails(err, errors.ErrUnsupported, "flags cannot work")
		if p.OK(all[0].Resize(p.Ctx, 2000)); all[0].Info().OneLaunchLimit != first.OneLaunchLimit {
			p.Errorf("a resize went from %v to %v", first, all[0].Info())
		}
		for _, m := range all {
			p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
		}
	})
}

func TestSignalsThroughTheCPUCannotBeCaptured(t *testing.T) {
	c := machine{Config: standin.Config{GPUs: 1, RegisterResult: notPermitted}, ranks: 2}
	c.play(t, c.build(t), func(p *multicastRank) {
		m := p.alloc(1000)
		_, err := p.S.Capture(func() error { return m.Barrier(p.S) })
		p.Fails(err, gpumem.ErrCapturing, "cannot reach shared host memory")
		_, err = Alloc(p.Ctx, p.Group, p.Dev, 1000, WithDeviceFault())
		p.Fails(err, errors.ErrUnsupported, "device fault")
		p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}
