package soak

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testnorm"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/userbuf"
)

// replays is how often a graph of collectives runs, or the calls that it holds.
const replays = 3

// captureTogether returns the graph, and what launches it or, in one round, makes its calls. All the ranks do the same in a
// round, since a wait for the device between the calls that match a sibling's graph would deadlock them.
func (r *rank) captureTogether(calls func() error) (graph *gpumem.Graph, run func(round int) error) {
	graph = must.Get(r.s.Capture(calls))
	r.ok(r.g.Barrier(r.ctx)) // A capture waits for any wait for the device, and that would for a rank that has launched.
	direct := r.agreed.IntN(replays)
	return graph, func(round int) error {
		if round == direct {
			r.note("  call")
			return calls()
		}
		r.note("  launch")
		return graph.Launch(r.s)
	}
}

// replaySum sums in a user buffer that only the graph holds.
func (r *rank) replaySum() bool {
	size := 4 * (1 + r.agreed.IntN(r.large/32>>r.agreed.IntN(8)))
	m, err := multicast.Alloc(r.ctx, r.g, r.dev, size)
	if !r.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	pool, err := userbuf.New(r.ctx, r.g, r.dev, userbuf.Config{BufferSize: size, MinSlots: 2})
	if !r.ok(err, gpumem.ErrOutOfMemory) {
		r.ok(m.Close(r.ctx))
		return false
	}
	r.note("  %d bytes: %v", size, m.Info())
	local := must.Get(m.Local())
	graph, run := r.captureTogether(func() error {
		slot, err := pool.AcquireTensor(r.ctx, r.s, dtype.Float32, size/4)
		if err != nil {
			return err
		}
		return errors.Join(slot.Buffer().CopyFrom(r.s, local), pool.AllReduce(r.ctx, r.s, slot), r.copyByKernel(local, slot.Buffer()),
			slot.Free(), m.Barrier(r.s))
	})
	neighbour := must.Get(m.Peer((r.g.Rank() + 1) % r.g.Size()))
	for round := range replays {
		r.verify(piece{neighbour, r.sum(local, func(gpumem.Tensor) error { return run(round) }).want})
		r.ok(r.g.Barrier(r.ctx)) // The neighbour is about to write again.
	}
	r.ok(graph.Close())
	r.ok(pool.Close(r.ctx))
	return r.ok(m.Close(r.ctx))
}

// copyByKernel is for a copy behind a collective in a graph, which on a copy engine could hold up a sibling's. A batch of short
// pieces takes the kernel.
func (r *rank) copyByKernel(dst, src gpumem.Buffer) error {
	if r.onHost { // There may be no room for the list.
		return dst.CopyFrom(r.s, src)
	}
	var pieces []gpumem.Copy
	for at, step := 0, min(small, dst.Len()/2); at < dst.Len(); at += step {
		size := min(step, dst.Len()-at)
		pieces = append(pieces, gpumem.Copy{Dst: must.Get(dst.Slice(at, size)), Src: must.Get(src.Slice(at, size))})
	}
	return r.s.CopyBatch(pieces)
}

func canNorm(w *world) error {
	if w.onStandIn() {
		return fmt.Errorf("%w: the stand-in does not imitate its kernel", errors.ErrUnsupported)
	}
	return w.dev.Require(gpumem.FeatureSharing)
}

// replayNorm has sizes on both sides of the limits for one shot and one launch.
func (r *rank) replayNorm() bool {
	c := testnorm.Case{
		Elem: []dtype.Type{dtype.Float16, dtype.BFloat16}[r.agreed.IntN(2)], Ranks: r.g.Size(),
		Hidden: 8 * (1 + r.agreed.IntN(4096>>r.agreed.IntN(8))),
	}
	c.Tokens = 1 + r.agreed.IntN(1+r.large/24/c.Hidden>>r.agreed.IntN(8))
	m, all, err := multicast.AllocTensor(r.ctx, r.g, r.dev, c.Elem, []int{4, c.Tokens, c.Hidden})
	if !r.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	r.note("  %+v: %v", c, m.Info())
	x, out, residual, weight := must.Get(all.At(0)), must.Get(all.At(1)), must.Get(all.At(2)), must.Get(all.At(3, 0))
	graph, run := r.captureTogether(func() error {
		norm := multicast.Norm{Weight: weight, Residual: residual, Epsilon: testnorm.Epsilon}
		return errors.Join(m.AllReduceNorm(r.s, out, x, norm), m.GatherResidual(r.s, residual))
	})
	for round := range replays {
		c.Seed = r.agreed.IntN(1000)
		own := piece{x.Buffer(), c.X(r.g.Rank())}
		if r.chance(2) {
			r.stall(r.s)
		}
		for _, input := range []piece{own, {residual.Buffer(), c.Residual()}, {weight.Buffer(), c.Weight()}} {
			r.upload(input)
		}
		r.ok(run(round))
		for _, result := range []piece{own, {residual.Buffer(), c.Total()}, {out.Buffer(), c.Out()}} {
			r.verify(result)
		}
	}
	r.ok(graph.Close())
	return r.ok(m.Close(r.ctx))
}
