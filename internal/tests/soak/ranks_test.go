package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

var rankOps = []operation{
	{name: "ranks/multicast", weight: 1, run: asRanks((*rank).useMulticast), require: feature(gpumem.FeatureSharing)},
	{name: "ranks/userbuf", weight: 1, run: asRanks((*rank).useUserbuf), require: feature(gpumem.FeatureSharing)},
	{name: "ranks/graph", weight: 1, run: asRanks((*rank).replaySum), require: feature(gpumem.FeatureSharing)},
	{name: "ranks/norm", weight: 1, run: asRanks((*rank).replayNorm), require: canNorm},
	{name: "ranks/nccl", weight: 2, run: withTwo(onDevice, throughNCCL), require: hasNCCL},
	{name: "ranks/nccl-graph", weight: 1, run: withTwo(onDevice, replayNCCL), require: hasNCCL},
}

// rank is a worker in a group, on the same device as all the others.
type rank struct {
	*worker
	g *group.Group
	// agreed makes the same choices on every rank.
	agreed *rand.Rand
}

func asRanks(use func(*rank) bool) func(*worker) bool {
	return func(w *worker) bool {
		if !w.rankTurn.TryLock() {
			return false
		}
		defer w.rankTurn.Unlock()
		job, done := w.rng.Uint64(), false
		w.ok(group.Run(w.ctx, 2+w.rng.IntN(3), func(ctx context.Context, g *group.Group) error {
			r := &rank{w.newWorker(fmt.Sprint(w.name, ", ", g), job+uint64(g.Rank())), g, rand.New(rand.NewPCG(job, 0))}
			return r.guard(func() {
				r.s = r.newStream()
				if used := use(r); g.Rank() == 0 {
					done = used
				}
				r.leave()
			})
		}))
		return done
	}
}

// terms is this rank's count floats and their sums over the ranks, which are whole numbers and so exact.
func (r *rank) terms(count int) (own, sums []byte) {
	const period = 251
	offset := r.agreed.IntN(period)
	for i := range period {
		term, size := float32((i+offset)%period), r.g.Size()
		own = binary.LittleEndian.AppendUint32(own, math.Float32bits(term*float32(r.g.Rank()+1)))
		sums = binary.LittleEndian.AppendUint32(sums, math.Float32bits(term*float32(size*(size+1)/2)))
	}
	return bytes.Repeat(own, count/period+1)[:4*count], bytes.Repeat(sums, count/period+1)[:4*count]
}

// sum fills b with this rank's terms, and returns what it holds after reduce.
func (r *rank) sum(b gpumem.Buffer, reduce func(gpumem.Tensor) error) piece {
	own, sums := r.terms(b.Len() / 4)
	x := must.Get(gpumem.AsTensor(b, dtype.Float32, b.Len()/4))
	if r.chance(2) {
		r.stall(r.s)
	}
	r.ok(gpumem.Upload(r.ctx, r.s, x, own))
	r.ok(reduce(x))
	return piece{b, sums}
}

// witness is memory of a pool under pressure, or nil. It is never the sleeper's, since Sleep would wait for this
// rank's stream, that for another rank, and the other for the Wake.
func (r *rank) witness(size int) *item {
	return r.alloc(pick(r.worker, r.pressed), size, gpumem.WithZeros())
}

func (r *rank) useMulticast() bool {
	size := 4 * (1 + r.agreed.IntN(r.large/16))
	witness := r.witness(size)
	var opts []multicast.Option
	if r.agreed.IntN(3) == 0 {
		opts = append(opts, multicast.WithBarrier(multicast.StreamOps))
	}
	m, err := multicast.Alloc(r.ctx, r.g, r.dev, size, opts...)
	if !r.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	r.note("  %d bytes: %v", size, m.Info())
	p := r.sum(must.Get(m.Local()), func(x gpumem.Tensor) error { return m.AllReduce(r.s, x) })
	r.verify(p)
	if r.ok(m.Resize(r.ctx, 2*size), gpumem.ErrOutOfMemory) {
		p = piece{must.Get(m.Local()), append(p.want, make([]byte, size)...)}
	}

	root := r.agreed.IntN(r.g.Size())
	news := p.slice(0, 1+r.agreed.IntN(size))
	if copy(news.want, bytes.Repeat([]byte{byte(root)}, len(news.want))); r.g.Rank() == root {
		r.ok(news.buf.Fill(r.s, byte(root)))
	}
	r.ok(m.Broadcast(r.s, news.tensor(), root))
	r.gather(m, p)
	next, previous := (r.g.Rank()+1)%r.g.Size(), (r.g.Rank()+r.g.Size()-1)%r.g.Size()
	if r.agreed.IntN(2) == 0 {
		r.ok(m.Barrier(r.s))
	} else {
		r.ok(errors.Join(m.Signal(r.s, previous), m.Wait(r.s, next)))
	}
	neighbour := piece{must.Get(m.Peer(next)), p.want}
	r.verify(neighbour)
	if witness != nil {
		r.copy(r.matched(witness.piece, neighbour))
	}
	return r.ok(m.Close(r.ctx))
}

// gather has each rank fill a part at the end of p.
func (r *rank) gather(m *multicast.Memory, p piece) {
	size := 1 + r.agreed.IntN(len(p.want)/r.g.Size())
	all := p.slice(len(p.want)-size*r.g.Size(), size*r.g.Size())
	for rank := range r.g.Size() {
		part, value := all.slice(rank*size, size), byte(0x80+rank)
		if copy(part.want, bytes.Repeat([]byte{value}, size)); rank == r.g.Rank() {
			r.ok(part.buf.Fill(r.s, value))
		}
	}
	r.ok(m.AllGather(r.s, all.tensor()))
}

// useUserbuf frees each slot with its sum still queued.
func (r *rank) useUserbuf() bool {
	slot := 4 * (1 + r.agreed.IntN(r.large/32))
	const rounds = 4
	witness := r.witness(rounds * slot)
	pool, err := userbuf.New(r.ctx, r.g, r.dev, userbuf.Config{BufferSize: slot, MinSlots: 2, Checked: r.agreed.IntN(2) == 0})
	if !r.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	for round := range rounds {
		b := must.Get(pool.Acquire(r.ctx, r.s, 4*(1+r.agreed.IntN(slot/4))))
		p := r.sum(b, func(x gpumem.Tensor) error { return pool.AllReduce(r.ctx, r.s, x) })
		if r.agreed.IntN(2) == 0 {
			p.buf = pick(r.worker, must.Get(pool.Peers(r.ctx, r.s, b)))
		}
		if witness != nil {
			r.copy(witness.slice(round*slot, b.Len()), p)
		} else {
			r.verify(p)
		}
		r.ok(b.Free())
	}
	return r.ok(pool.Close(r.ctx))
}

// communicator has one rank, since NCCL refuses goroutines that share a GPU.
type communicator struct {
	lack error
	g    *group.Group
	*nccl.Comm
}

func hasNCCL(w *world) error { return w.comm.lack }

func (w *worker) openNCCL() {
	if skipped("ranks/nccl") && skipped("ranks/nccl-graph") {
		return
	}
	if w.onGPU {
		for _, setting := range testdev.NCCLEnv() {
			name, value, _ := strings.Cut(setting, "=")
			w.t.Setenv(name, value)
		}
	}
	w.comm.g = must.Get(group.Join(w.ctx))
	w.comm.Comm, w.comm.lack = nccl.New(w.ctx, w.comm.g, w.dev, nccl.WithLibrary(w.nccl))
	w.ok(w.comm.lack, errors.ErrUnsupported)
}

func (w *worker) closeNCCL() {
	if w.comm.Comm != nil {
		w.ok(w.comm.Close(w.ctx))
	}
	w.ok(w.comm.g.Close())
}

// throughNCCL sums over one rank, which is a copy, and frees the source with that queued.
func throughNCCL(w *worker, dstItem, srcItem *item) bool {
	dst, src := w.matched(dstItem.piece, srcItem.piece)
	w.do(func() error { return w.comm.Queue(w.ctx, w.s, nccl.AllReduce(dst.tensor(), src.tensor(), nccl.Sum)) })
	copy(dst.want, src.want)
	w.free(srcItem)
	return true
}

// replayNCCL closes the graph with its last launch still queued.
func replayNCCL(w *worker, dstItem, srcItem *item) bool {
	dst, src := w.matched(dstItem.piece, srcItem.piece)
	var graph *gpumem.Graph
	sum := func() error { return w.comm.Queue(w.ctx, w.s, nccl.AllReduce(dst.tensor(), src.tensor(), nccl.Sum)) }
	if !w.do(func() (err error) { graph, err = w.s.Capture(sum); return err }, gpumem.ErrOutOfMemory) {
		return false
	}
	for range 2 {
		w.write(src)
		w.stall(w.s)
		w.do(func() error { return graph.Launch(w.s) })
		copy(dst.want, src.want)
	}
	w.ok(graph.Close())
	w.verify(dst)
	return true
}
