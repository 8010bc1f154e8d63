//go:build linux

package userbuf_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

func TestABadConfigOnOneRankFailsOnAll(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		for _, c := range []struct {
			cfg  userbuf.Config
			want string
		}{
			{userbuf.Config{}, "BufferSize is 0"},
			{userbuf.Config{BufferSize: math.MaxInt}, "more than a process can hold"},
			{userbuf.Config{BufferSize: 8, MinSlots: math.MaxInt}, "more than a process can hold"},
			{userbuf.Config{BufferSize: 8, MaxSlots: -1}, "negative"},
			{userbuf.Config{BufferSize: 8, MaxSlots: 1, MinSlots: 2}, "above the MaxSlots"},
			{userbuf.Config{BufferSize: 8, Comm: new(nccl.Comm)}, "make Comm from that group"},
			{userbuf.Config{BufferSize: 9}, "BufferSize 9"},
			{userbuf.Config{BufferSize: 8, Checked: true}, "Checked true"},
		} {
			if g.Me == 0 {
				c.cfg = userbuf.Config{BufferSize: 8}
			}
			g.Fails(errOf(userbuf.New(g.Ctx, g.Group, g.Dev, c.cfg)), nil, c.want)
		}
		g.Fails(errOf(userbuf.New(g.Ctx, g.Group, nil, userbuf.Config{BufferSize: 8})), nil, "device")
		g.Fails(errOf(userbuf.New(g.Ctx, nil, g.Dev, userbuf.Config{BufferSize: 8})), nil, "group")
		g.OK(g.Barrier(g.Ctx))
	})
}

func TestBadCallsTakeNothing(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64, MaxSlots: 1})
		foreign := testdev.NewStream(g.TB, testdev.OpenNamed(g.TB, "host", testdev.Options{}))
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, 65)), nil, "BufferSize of 64")
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, -1)), nil, "-1 bytes")
		g.Fails(errOf(p.Acquire(g.Ctx, nil, 1)), nil, "stream")
		g.Fails(errOf(p.Acquire(g.Ctx, foreign, 1)), nil, "another device")
		g.Fails(errOf(p.Acquire(nil, g.S, 1)), nil, "context") //nolint:staticcheck // That is the test.
		g.Fails(errOf(p.AcquireTensor(g.Ctx, g.S, dtype.Float32, 1<<32, 1<<32)), nil, "too large")
		g.Fails(errOf(p.AcquireTensor(g.Ctx, g.S, dtype.Type(200), 1)), nil, "type")
		g.Fails(p.AllReduce(g.Ctx, g.S, gpumem.Tensor{}), nil, "")

		empty, err := p.AcquireTensor(g.Ctx, g.S, dtype.Float32, 0, 4)
		g.OK(errors.Join(err, p.AllReduce(g.Ctx, g.S, empty), empty.Free()))
		x := g.acquire(p, g.S, 4, 0)
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, 1)), gpumem.ErrOutOfMemory, "raise MaxSlots")
		g.Fails(errOf(x.Resize(g.S, 17)), nil, "64 bytes")
		x, err = x.Resize(g.S, 16)
		g.OK(err)
		g.sum(p, x, 0)

		addr := g.addr(x)
		g.Fails(p.Close(g.Ctx), gpumem.ErrLeak, "")
		g.Fails(x.Free(), gpumem.ErrFreed, "")
		for _, gone := range []*userbuf.Pool{p, nil, {}} {
			g.Fails(errOf(gone.Acquire(g.Ctx, g.S, 1)), nil, "the pool is")
			g.Fails(errOf(gone.Peers(g.Ctx, g.S, x.Buffer())), nil, "the pool is")
			g.Fails(gone.AllReduce(g.Ctx, g.S, x), nil, "the pool is")
			if _, found := gone.Find(addr); found || gone.Stats().Slots != 0 || gone.Close(g.Ctx) != nil {
				g.Error("a pool that is gone still answers")
			}
		}
	})
}

func TestCheckedModeNamesTheRankThatDrifts(t *testing.T) {
	onHost(t, 3, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64, Checked: true})
		x, y := g.acquire(p, g.S, 4, 0), g.acquire(p, g.S, 4, 1)
		odd, cols := x, 4
		if g.Me == 2 {
			odd, cols = y, 2
		}
		g.Fails(p.AllReduce(g.Ctx, g.S, odd), group.ErrMismatch, "rank 2")
		g.Fails(errOf(p.Peers(g.Ctx, g.S, odd.Buffer())), group.ErrMismatch, "rank 2")
		g.Fails(errOf(p.AcquireTensor(g.Ctx, g.S, dtype.Float32, 8/cols, cols)), group.ErrMismatch, "[4 2]")
		g.OK(odd.Free())
		g.Fails(errOf(p.Acquire(g.Ctx, g.S, 1)), group.ErrMismatch, "rank 2")
		_, _ = x.Free(), y.Free()
		g.OK(errors.Join(g.acquire(p, g.S, 4, 0).Free(), p.Close(g.Ctx)))
	})
}

func TestAHoldOnOneRankChangesNoSlot(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.S, 4, 0)
		g.sum(p, x, 0)
		if g.Me == 0 {
			g.OK(x.Free())
			g.Fails(p.Close(g.Ctx), gpumem.ErrBusy, "rank 1")
		} else {
			kept, err := x.Retain()
			release, holdErr := x.Buffer().Hold()
			g.OK(errors.Join(err, holdErr, x.Free()))
			ctx, cancel := context.WithTimeout(g.Ctx, 20*time.Millisecond)
			defer cancel()
			g.Fails(errOf(p.Acquire(ctx, g.S, 1)), gpumem.ErrBusy, "slot 0")
			g.expect(g.S, kept, g.summed(0))
			g.OK(kept.Free())
			g.Fails(p.Close(g.Ctx), gpumem.ErrBusy, "rank 1")
			g.Fails(g.Dev.Close(), gpumem.ErrBusy, "held")
			time.AfterFunc(20*time.Millisecond, release)
		}
		x = g.acquire(p, g.S, 4, 0)
		g.sum(p, x, 1)
		g.OK(errors.Join(x.Free(), p.Close(g.Ctx)))
	})
}

func TestAGraphKeepsItsSlot(t *testing.T) {
	onHost(t, 1, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x, replayer := g.acquire(p, g.S, 16, 0), g.NewStream()
		graph, err := g.S.Capture(func() error {
			g.Fails(errOf(p.Peers(g.Ctx, g.S, x.Buffer())), gpumem.ErrCapturing, "")
			return gpumem.Fill(g.S, x, float32(1))
		})
		g.OK(errors.Join(err, x.Free()))
		ctx, cancel := context.WithTimeout(g.Ctx, 20*time.Millisecond)
		defer cancel()
		g.Fails(errOf(p.Acquire(ctx, g.S, 1)), gpumem.ErrBusy, "graph")
		g.Fails(p.Close(g.Ctx), gpumem.ErrBusy, "graph")

		resume := testdev.Stall(g.TB, replayer)
		g.OK(errors.Join(graph.Launch(replayer), graph.Close()))
		y := g.acquire(p, g.S, 16, 0)
		g.OK(gpumem.Fill(g.S, y, float32(2)))
		g.StillWaits(g.S)
		resume()
		g.expect(g.S, y, all(2))
		g.OK(errors.Join(y.Free(), p.Close(g.Ctx)))
	})
}

// A rank that returns early runs its deferred Close, while the other waits for a sum.
func TestCloseAgainstASumFailsBoth(t *testing.T) {
	onHost(t, 2, func(g *poolRank) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.S, 4, 0)
		if g.Me == 0 {
			g.Fails(errors.Join(p.AllReduce(g.Ctx, g.S, x), g.S.Sync(g.Ctx)), group.ErrMismatch, "Close or Resize on rank 1")
		}
		g.OK(x.Free())
		g.Fails(p.Close(g.Ctx), group.ErrMismatch, "Close or Resize on rank 1")
	})
}
