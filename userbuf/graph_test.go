//go:build linux

package userbuf_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/userbuf"
)

// onDevice checks for races too.
func onDevice(t *testing.T, size int, fn func(*poolRank)) {
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		fn(newPoolRank(t, r, gpumemtest.Open(t)))
	})
}

// sumThrough leaves the sum of in over the ranks in out, by way of a buffer that it frees.
func (g *poolRank) sumThrough(p *userbuf.Pool, s *gpumem.Stream, out, in gpumem.Tensor, wantSlot int) error {
	x := g.acquire(p, s, in.Len(), wantSlot)
	return errors.Join(x.CopyFrom(s, in), p.AllReduce(g.Ctx, s, x), out.CopyFrom(s, x), x.Free())
}

func (g *poolRank) private(value float32) gpumem.Tensor {
	x := must.Get(g.S.NewTensor(dtype.Float32, 16))
	g.Cleanup(func() { _ = x.Free() })
	g.OK(errors.Join(gpumem.Fill(g.S, x, value), g.S.Sync(g.Ctx)))
	return x
}

func TestACaptureReservesItsSlots(t *testing.T) {
	onDevice(t, 2, func(g *poolRank) {
		p, value := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 2, Checked: true}), g.private(1)
		capture := func(slot int) (*gpumem.Graph, error) {
			return g.S.Capture(func() error {
				return errors.Join(g.sumThrough(p, g.S, value, value, slot), g.sumThrough(p, g.S, value, value, slot))
			})
		}
		first, second := must.Get(capture(0)), must.Get(capture(1))
		_, err := g.S.Capture(func() error { return errOf(p.Acquire(g.Ctx, g.S, 1)) })
		g.Fails(err, gpumem.ErrCapturing, "cannot grow", "MinSlots")
		g.OK(errors.Join(first.Launch(g.S), g.sumThrough(p, g.S, value, value, 2), second.Launch(g.S), first.Launch(g.S)))
		g.expect(g.S, value, all(1<<7))
		g.Fails(p.Close(g.Ctx), gpumem.ErrBusy, "graph")
		g.OK(errors.Join(first.Close(), g.sumThrough(p, g.S, value, value, 0), second.Close(), p.Close(g.Ctx)))
	})
}

func TestALaunchFollowsTheSlotsEarlierUsers(t *testing.T) {
	onDevice(t, 2, func(g *poolRank) {
		p, value, copied, reader := g.pool(userbuf.Config{BufferSize: 64}), g.private(1), g.private(0), g.NewStream()
		x := g.acquire(p, reader, 16, 0)
		g.OK(gpumem.Fill(reader, x, float32(10+g.Me)))
		views, resume := must.Get(p.Peers(g.Ctx, reader, x.Buffer())), func() {}
		if g.Me == 1 { // Rank 0 must not overwrite what this has yet to read.
			resume = testdev.Stall(g.TB, reader)
		}
		g.OK(errors.Join(copied.Buffer().CopyFrom(reader, views[1-g.Me]), x.Free()))
		graph := must.Get(g.S.Capture(func() error { return g.sumThrough(p, g.S, value, value, 0) }))
		g.OK(graph.Launch(g.S))
		g.StillWaits(g.S)
		g.OK(g.Barrier(g.Ctx))
		resume()
		g.expect(reader, copied, all(11-g.Me))
		g.expect(g.S, value, all(2))
		g.OK(errors.Join(graph.Close(), p.Close(g.Ctx)))
	})
}

func TestGraphsOfOnePoolShareSlotsAndTakeTurns(t *testing.T) {
	onDevice(t, 1, func(g *poolRank) {
		p, graphs := g.pool(userbuf.Config{BufferSize: 64, MinSlots: 1, MaxSlots: 1}), must.Get(g.Dev.NewGraphPool())
		value, copied, reader := g.private(1), g.private(0), g.NewStream()
		var result gpumem.Tensor
		spoiler := must.Get(graphs.Capture(g.S, func() error { return g.sumThrough(p, g.S, value, value, 0) }))
		maker := must.Get(graphs.Capture(g.S, func() error {
			result = g.acquire(p, g.S, 16, 0)
			return gpumem.Fill(g.S, result, float32(7))
		}))
		g.OK(errors.Join(maker.Launch(g.S), g.S.Sync(g.Ctx)))
		resume := testdev.Stall(g.TB, reader)
		g.OK(errors.Join(copied.CopyFrom(reader, result), spoiler.Launch(g.S)))
		g.StillWaits(g.S)
		resume()
		g.expect(reader, copied, all(7))
		g.OK(errors.Join(result.Free(), spoiler.Close(), maker.Close(), graphs.Close(), p.Close(g.Ctx)))
	})
}

// Only the library orders the second use of the slot, on two branches, after the first on a third.
func TestBranchesReuseASlotInOrder(t *testing.T) {
	onDevice(t, 1, func(g *poolRank) {
		p, first, second := g.pool(userbuf.Config{BufferSize: 8 << 20}), g.private(0), g.private(0)
		branches, event := []*gpumem.Stream{g.NewStream(), g.NewStream()}, must.Get(g.Dev.NewEvent())
		graph := must.Get(g.S.Capture(func() error {
			g.OK(errors.Join(g.S.Record(event), branches[0].Wait(event), branches[1].Wait(event)))
			x := g.acquire(p, g.S, 2<<20, 0)
			g.OK(errors.Join(gpumem.Fill(g.S, x, float32(1)), first.CopyFrom(g.S, must.Get(x.Slice(0, 16))), x.Free()))
			y := g.acquire(p, branches[0], 16, 0)
			g.OK(errors.Join(gpumem.Fill(branches[1], y, float32(2)), second.CopyFrom(branches[1], y), y.Free()))
			return errors.Join(branches[0].Record(event), g.S.Wait(event), branches[1].Record(event), g.S.Wait(event))
		}))
		for range 5 {
			g.OK(graph.Launch(g.S))
			g.expect(g.S, first, all(1))
			g.expect(g.S, second, all(2))
			g.OK(gpumem.Fill(g.S, second, float32(0)))
		}
		g.OK(errors.Join(graph.Close(), p.Close(g.Ctx)))
	})
}

func TestAnEnginesCapturesShareSlotsByKey(t *testing.T) {
	onDevice(t, 1, func(g *poolRank) {
		p, dev, lent := g.pool(userbuf.Config{BufferSize: 64}), (*core.Device)(g.Dev), g.NewStream()
		engines, handle := must.Get(dev.AdoptEngineStream(lent.Handle())), driver.Stream(lent.Handle())
		s := (*gpumem.Stream)(engines)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		g.OK(dev.Driver().BeginCapture(handle))
		g.Fails(errOf(p.Acquire(g.Ctx, s, 1)), gpumem.ErrCapturing, "needs a key")
		for _, c := range [][2]int{{7, 0}, {8, 1}, {7, 0}} {
			engines.SetCaptureKey(uint64(c[0]))
			g.OK(g.acquire(p, s, 16, c[1]).Free())
		}
		dev.Driver().AbandonCapture(handle)
		g.OK(g.acquire(p, s, 16, 2).Free())
		engines.Timeline().NoteUnused()
		g.OK(errors.Join(s.Close(), p.Close(g.Ctx)))
	})
}

func TestANormBetweenSlabs(t *testing.T) {
	onDevice(t, 2, func(g *poolRank) {
		const elem, tokens, hidden = dtype.Float16, 3, 16
		p := g.pool(userbuf.Config{BufferSize: 512, MinSlots: 1, MaxSlots: 3, Checked: true})
		var buffers [3]gpumem.Tensor
		for i := range buffers {
			buffers[i] = must.Get(p.AcquireTensor(g.Ctx, g.S, elem, tokens, hidden))
			g.OK(gpumem.Fill(g.S, buffers[i], dtype.ToF16(float32(i+g.Me*(i%2)))))
		}
		out, x, residual, weight := buffers[0], buffers[1], buffers[2], must.Get(g.S.NewTensor(elem, hidden))
		norm := multicast.Norm{Weight: weight, Residual: residual, Epsilon: 1e-6}
		g.Fails(p.AllReduceNorm(g.Ctx, g.S, weight, x, norm), nil, "not inside a buffer")
		g.OK(errors.Join(gpumem.Fill(g.S, weight, dtype.ToF16(4)), p.AllReduceNorm(g.Ctx, g.S, out, x, norm), p.GatherResidual(g.Ctx, g.S, residual)))
		g.expect(g.S, out, all(4))
		g.expect(g.S, residual, all(5))
		g.OK(errors.Join(out.Free(), x.Free(), residual.Free(), weight.Free(), p.Close(g.Ctx)))
	})
}
