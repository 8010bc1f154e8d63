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
	onHost(t, 2, func(g *rig) {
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
			if g.me == 0 {
				c.cfg = userbuf.Config{BufferSize: 8}
			}
			g.refused(errOf(userbuf.New(g.Ctx, g.Group, g.dev, c.cfg)), nil, c.want)
		}
		g.refused(errOf(userbuf.New(g.Ctx, g.Group, nil, userbuf.Config{BufferSize: 8})), nil, "device")
		g.refused(errOf(userbuf.New(g.Ctx, nil, g.dev, userbuf.Config{BufferSize: 8})), nil, "group")
		g.must(g.Barrier(g.Ctx))
	})
}

func TestBadCallsTakeNothing(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64, MaxSlots: 1})
		foreign := testdev.NewStream(g.t, open(g.t, "host", testdev.Options{}))
		g.refused(errOf(p.Acquire(g.Ctx, g.s, 65)), nil, "BufferSize of 64")
		g.refused(errOf(p.Acquire(g.Ctx, g.s, -1)), nil, "-1 bytes")
		g.refused(errOf(p.Acquire(g.Ctx, nil, 1)), nil, "stream")
		g.refused(errOf(p.Acquire(g.Ctx, foreign, 1)), nil, "another device")
		g.refused(errOf(p.Acquire(nil, g.s, 1)), nil, "context") //nolint:staticcheck // That is the test.
		g.refused(errOf(p.AcquireTensor(g.Ctx, g.s, dtype.Float32, 1<<32, 1<<32)), nil, "too large")
		g.refused(errOf(p.AcquireTensor(g.Ctx, g.s, dtype.Type(200), 1)), nil, "type")
		g.refused(p.AllReduce(g.Ctx, g.s, gpumem.Tensor{}), nil, "")

		empty, err := p.AcquireTensor(g.Ctx, g.s, dtype.Float32, 0, 4)
		g.must(errors.Join(err, p.AllReduce(g.Ctx, g.s, empty), empty.Free()))
		x := g.acquire(p, g.s, 4, 0)
		g.refused(errOf(p.Acquire(g.Ctx, g.s, 1)), gpumem.ErrOutOfMemory, "raise MaxSlots")
		g.refused(errOf(x.Resize(g.s, 17)), nil, "64 bytes")
		x, err = x.Resize(g.s, 16)
		g.must(err)
		g.sum(p, x, 0)

		addr := g.addr(x)
		g.refused(p.Close(g.Ctx), gpumem.ErrLeak, "")
		g.refused(x.Free(), gpumem.ErrFreed, "")
		for _, gone := range []*userbuf.Pool{p, nil, {}} {
			g.refused(errOf(gone.Acquire(g.Ctx, g.s, 1)), nil, "the pool is")
			g.refused(errOf(gone.Peers(g.Ctx, g.s, x.Buffer())), nil, "the pool is")
			g.refused(gone.AllReduce(g.Ctx, g.s, x), nil, "the pool is")
			if _, found := gone.Find(addr); found || gone.Stats().Slots != 0 || gone.Close(g.Ctx) != nil {
				g.t.Error("a pool that is gone still answers")
			}
		}
	})
}

func TestCheckedModeNamesTheRankThatDrifts(t *testing.T) {
	onHost(t, 3, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64, Checked: true})
		x, y := g.acquire(p, g.s, 4, 0), g.acquire(p, g.s, 4, 1)
		odd, cols := x, 4
		if g.me == 2 {
			odd, cols = y, 2
		}
		g.refused(p.AllReduce(g.Ctx, g.s, odd), group.ErrMismatch, "rank 2")
		g.refused(errOf(p.Peers(g.Ctx, g.s, odd.Buffer())), group.ErrMismatch, "rank 2")
		g.refused(errOf(p.AcquireTensor(g.Ctx, g.s, dtype.Float32, 8/cols, cols)), group.ErrMismatch, "[4 2]")
		g.must(odd.Free())
		g.refused(errOf(p.Acquire(g.Ctx, g.s, 1)), group.ErrMismatch, "rank 2")
		_, _ = x.Free(), y.Free()
		g.must(errors.Join(g.acquire(p, g.s, 4, 0).Free(), p.Close(g.Ctx)))
	})
}

func TestAHoldOnOneRankChangesNoSlot(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.s, 4, 0)
		g.sum(p, x, 0)
		if g.me == 0 {
			g.must(x.Free())
			g.refused(p.Close(g.Ctx), gpumem.ErrBusy, "rank 1")
		} else {
			kept, err := x.Retain()
			release, holdErr := x.Buffer().Hold()
			g.must(errors.Join(err, holdErr, x.Free()))
			ctx, cancel := context.WithTimeout(g.Ctx, 20*time.Millisecond)
			defer cancel()
			g.refused(errOf(p.Acquire(ctx, g.s, 1)), gpumem.ErrBusy, "slot 0")
			g.expect(g.s, kept, g.summed(0))
			g.must(kept.Free())
			g.refused(p.Close(g.Ctx), gpumem.ErrBusy, "rank 1")
			g.refused(g.dev.Close(), gpumem.ErrBusy, "held")
			time.AfterFunc(20*time.Millisecond, release)
		}
		x = g.acquire(p, g.s, 4, 0)
		g.sum(p, x, 1)
		g.must(errors.Join(x.Free(), p.Close(g.Ctx)))
	})
}

func TestAGraphKeepsItsSlot(t *testing.T) {
	onHost(t, 1, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x, replayer := g.acquire(p, g.s, 16, 0), testdev.NewStream(g.t, g.dev)
		graph, err := g.s.Capture(func() error {
			g.refused(errOf(p.Acquire(g.Ctx, g.s, 1)), gpumem.ErrCapturing, "")
			g.refused(p.AllReduce(g.Ctx, g.s, x), gpumem.ErrCapturing, "")
			g.refused(errOf(p.Peers(g.Ctx, g.s, x.Buffer())), gpumem.ErrCapturing, "")
			return gpumem.Fill(g.s, x, float32(1))
		})
		g.must(errors.Join(err, x.Free()))
		ctx, cancel := context.WithTimeout(g.Ctx, 20*time.Millisecond)
		defer cancel()
		g.refused(errOf(p.Acquire(ctx, g.s, 1)), gpumem.ErrBusy, "graph")
		g.refused(p.Close(g.Ctx), gpumem.ErrBusy, "graph")

		resume := testdev.Stall(g.t, replayer)
		g.must(errors.Join(graph.Launch(replayer), graph.Close()))
		y := g.acquire(p, g.s, 16, 0)
		g.must(gpumem.Fill(g.s, y, float32(2)))
		g.stillWaiting(g.s)
		resume()
		g.expect(g.s, y, all(2))
		g.must(errors.Join(y.Free(), p.Close(g.Ctx)))
	})
}

// A rank that returns early runs its deferred Close, while the other waits for a sum.
func TestCloseAgainstASumFailsBoth(t *testing.T) {
	onHost(t, 2, func(g *rig) {
		p := g.pool(userbuf.Config{BufferSize: 64})
		x := g.acquire(p, g.s, 4, 0)
		if g.me == 0 {
			g.refused(errors.Join(p.AllReduce(g.Ctx, g.s, x), g.s.Sync(g.Ctx)), group.ErrMismatch, "Close or Resize on rank 1")
		}
		g.must(x.Free())
		g.refused(p.Close(g.Ctx), group.ErrMismatch, "Close or Resize on rank 1")
	})
}
